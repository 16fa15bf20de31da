"""The best model that this machine can train in the time given. Its size is chosen to fit."""

max_minutes = 10
sampled_softmax_until = 0.97

value_tables = 3
mlp_tables = 3
induction_heads = True
rope_theta = 1e6  # more channels then turn slowly enough to compare tokens that lie far apart

hold_until = 0.05
min_lr_share = 0.1
average_over = 0.03

# Only as much of each file is downloaded as the run can use.
sources = [
    dict(
        name="stories",
        paths=[
            "hf://datasets/roneneldan/TinyStories@f54c09fd23315a6f9c86f9dc80f725de7d8f9c64"
            "/TinyStoriesV2-GPT4-train.txt"
        ],
        weight=0.9,
        max_mb=2200,
        license="CDLA-Sharing-1.0",
        min_chars=100,
        fix_mojibake=True,
    ),
    dict(
        name="python",
        paths=[
            "hf://datasets/common-pile/stackv2_edu_filtered@c354dbe88469a1153e97c6a63ac50591849654de"
            "/stack-edu-0073.json.gz"
        ],
        where={"metadata.language": "Python"},
        kind="python",
        weight=0.1,
        max_mb=250,
        license="permissive, file by file",
        max_chars=50_000,
        drop_generated=True,
        drop_invalid_python=True,
        drop_near_duplicates=True,
        redact=["email", "key", "phone", "ip"],
    ),
]
