"""The textbook GPT-2 block, trained with AdamW on TinyStories: a baseline to compare against."""

n_layer = 6
n_head = 6
n_embd = 384
block_size = 128
vocab_size = 8192

activation = "gelu"
positions = "learned"
qk_norm = False
bias = True
tie_head = True

optimizer = "adamw"
learning_rate = 1e-3
min_lr = 1e-4
hold_until = 0.0
weight_decay = 0.1
batch_size = 128

sources = [
    dict(
        name="stories",
        paths=[
            "hf://datasets/karpathy/tinystories-gpt4-clean@0397e27157956705a0260709da3095bb9c43d6a7"
            "/tinystories_gpt4_clean.parquet"
        ],
        max_mb=1200,
        license="CDLA-Sharing-1.0",
    ),
]
