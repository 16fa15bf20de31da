"""The main preset, for a GPU: 97M parameters on 432M tokens of stories, Python and Markdown."""

n_layer = 7
n_embd = 512  # in heads of 64
block_size = 512
vocab_size = 8192

# Token tables hold 73M of the parameters and cost no matmuls. They do much of an MLP's work,
# so the MLP can be narrow. A wider one would make an export over five times the model's size.
value_tables = 7
mlp_tables = 7
mlp_ratio = 1.5

induction_heads = True
rope_theta = 1e6  # more channels then rotate slowly enough to compare distant tokens
train_prenorm_gains = False  # which saves memory traffic, and costs no measurable quality

hold_until = 0.05
min_lr_share = 0.1
average_over = 0.03

tokens_per_parameter = 18  # of the 24M outside the tables
batch_size = 128  # 65,536 tokens a step, in as many micro-batches as the GPU's memory needs
eval_interval = 1000
eval_tokens = 200_000

_STORIES = "hf://datasets/karpathy/tinystories-gpt4-clean@0397e27157956705a0260709da3095bb9c43d6a7"
_STACK = "hf://datasets/common-pile/stackv2_edu_filtered@c354dbe88469a1153e97c6a63ac50591849654de"

# Reading stops at max_mb of text, so the rest of a file, and later files, are never downloaded.
sources = [
    dict(
        name="stories",
        paths=[f"{_STORIES}/tinystories_gpt4_clean.parquet"],
        weight=0.70,
        max_mb=2000,
        license="CDLA-Sharing-1.0",
    ),
    dict(
        name="python",
        paths=[f"{_STACK}/stack-edu-0073.json.gz"],
        where={"metadata.language": "Python"},
        kind="python",
        weight=0.27,
        fim_rate=0.5,  # half of its rows teach filling in the middle
        max_mb=700,
        license="permissive, file by file",
        max_chars=50_000,
        drop_generated=True,
        drop_invalid_python=True,
        drop_near_duplicates=True,
        redact=["email", "key", "phone", "ip"],
    ),
    dict(
        name="markdown",
        paths=[f"{_STACK}/stack-edu-0000.json.gz"],
        where={"metadata.language": "Markdown"},
        kind="prose",
        weight=0.03,
        max_mb=120,  # the mix needs about 50, after other languages and copies are dropped
        license="permissive, file by file",
        max_chars=50_000,
        language="en",
        fix_mojibake=True,
        drop_near_duplicates=True,
        redact=["email", "key", "phone", "ip"],
    ),
]
