"""Preference tuning (DPO) of a chat model. --data has records of prompt, chosen and rejected."""

chat = True
preferences = True
init_from = "out"  # the newest run that was tuned on conversations

beta = 0.1
batch_size = 8  # pairs
max_passes = 2
