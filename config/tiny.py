"""The demo, and for debugging: under a minute on a laptop, with no network, GPU or compiler."""

sources = [
    dict(name="stories", paths=["builtin:stories"], weight=0.4, license="MIT (generated)"),
    dict(name="python", paths=["builtin:functions"], weight=0.59, license="PSF-2.0"),
    dict(name="docs", paths=["builtin:markdown"], weight=0.01),
]
vocab_size = 1536

n_layer = 2
n_head = 2
n_embd = 64
block_size = 160  # room for a whole story
induction_heads = True
rope_theta = 1e6

batch_size = 8
max_iters = 600
hold_until = 0.05
min_lr_share = 0.1
average_over = 0.03
eval_tokens = 8_000
