"""Made-up text, and short ways to run the commands."""

import contextlib
import importlib
import io
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file

from slmkit import data, tokenizer
from slmkit.common.errors import UserError
from slmkit.evaluation.tasks.catalog import TASKS
from slmkit.model import GPT, GPTConfig, ModelError
from slmkit.preparation.stages import rows_of
from slmkit.runs.run import Run
from slmkit.runs.weights import save_weights
from slmkit.settings.request import Settings
from slmkit.training.objectives import next_token
from slmkit.training.planning.plan import Machine, Sizes
from slmkit.training.planning.planner import make_plan

ROOT = Path(__file__).parents[1]
SMALL = dict(n_layer=1, n_embd=32, n_head=2, block_size=32, batch_size=8, vocab_size=384)
SMALL |= dict(max_iters=20, eval_tokens=300, device="cpu", dtype="float32")
MISTAKES = (UserError, data.DataError, ModelError, tokenizer.TokenizerError, OSError)
NAMES = "Ada Ben Cleo Dov Elsa Finn Gus Hana Ivo June".split()
VERBS = "found painted carried dropped washed followed counted hid".split()
KINDS = "red tiny wooden shiny muddy quiet round heavy".split()
THINGS = "boat kite apple ladder drum shell basket lantern feather spoon".split()


def stories(count, seed=0, sentences=(5, 12)):
    rng = random.Random(seed)

    def sentence():
        return "{} {} the {} {}.".format(*map(rng.choice, (NAMES, VERBS, KINDS, THINGS)))

    def story():
        lines = [sentence() for _ in range(rng.randint(*sentences))]
        return " ".join(lines[:3]) + "\n\n" + " ".join(lines[3:])

    return [story() for _ in range(count)]


def write_documents(path, documents):
    Path(path).write_bytes("".join(f"{text}\n<|endoftext|>\n" for text in documents).encode())
    return Path(path).absolute()


def chats(count):
    rng = random.Random(0)

    def exchange():
        text = " ".join(rng.choices(THINGS, k=rng.randint(1, 6))) + f" {rng.randrange(1000)}"
        return [{"role": "user", "content": f"Say {text}"}, {"role": "assistant", "content": text}]

    return [{"messages": exchange() + exchange()[: 2 * (n % 2)]} for n in range(count)]


def preference_pairs(count, seed=0):
    """The chosen reply names the thing that was asked about, and is shorter."""
    rng = random.Random(seed)

    def pair(number):
        (thing, other), name = rng.sample(THINGS, 2), rng.choice(NAMES)
        prompt = f"Who {rng.choice(VERBS)} {thing} {number}?"
        return dict(prompt=prompt, chosen=f"{name} did.", rejected=f"{name} hid the {other}.")

    return [pair(number) for number in range(count)]


def write_rewards_config(body="return len(reply) % 7"):
    """Returns its name."""
    settings = "chat = True\ngroup_size = 4\nmax_new_tokens = 12\n"
    Path("rewards.py").write_text(f"{settings}def reward(prompt, reply, record):\n    {body}\n")
    return "rewards.py"


def post_train(config, base, records, out_dir, **flags):
    """`records` are written to a file, unless they are one."""
    if isinstance(records, list):
        records = write_lines("records.jsonl", records)
    small = dict(max_iters=6, batch_size=4, block_size=64, device="cpu", dtype="float32")
    small |= dict(init_from=base.folder, data=records, eval_tokens=300, eval_interval=100)
    call("train", config, out_dir=out_dir, **small | flags)
    return Run(Path(out_dir).absolute())


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Path(path).absolute()


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=64)
    return out.getvalue()


def benchmark_files():
    """Made-up records in each benchmark's layout on the hub, by OWNER/NAME/FILE."""

    def record(task, n, split):
        arc = {"text": ["so", "no", "ok"], "label": ["1", "2", "3"]}
        return {
            "hellaswag": dict(
                activity_label="Boats",
                ctx_a=f"Ada {n} rows.  [step] ",
                ctx_b="she",
                endings=["sinks [title]", "sings"],
                label="1",
            ),
            "arc": dict(question=f"Why {n}?", choices=arc, answerKey="3"),
            "piqa": dict(goal=f"Open {n}", sol1="pull", sol2="wait", label=0),
            "winogrande": dict(sentence=f"So {n} _ won.", option1="Ada", option2="Ben", answer="2"),
            "lambada": dict(text=f"{n}: Ada hid the boat"),
            "blimp": dict(sentence_good=f"Ada hid {n}.", sentence_bad=f"Hid Ada {n}."),
            "mmlu": dict(
                question=f"{split} {n}? ",
                subject=("old_art", "law")[n % 2],
                choices=list("wxyz"),
                answer=3,
            ),
        }[task.partition("_")[0]]

    files = {}
    for task, (data_set, names, _, examples, *_) in TASKS.items():
        for name in filter(None, [*names, examples]):
            rows = [record(task, n, "test" if name in names else "dev") for n in range(6)]
            lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
            address = f"{data_set.partition('@')[0]}/{name}"
            files[address] = lines if name.endswith(".jsonl") else parquet(rows)
    return files


def copy_benchmarks(folder):
    """Into a folder for --hub_dir."""
    for name, content in benchmark_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def arguments(plain, flags):
    return [*map(str, plain), *(f"--{name}={value}" for name, value in flags.items())]


def call(verb, *plain, **flags):
    """Run a command in this process. Returns what it prints to stdout."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        importlib.import_module(verb).main(arguments(plain, flags))
    return printed.getvalue()


def command_line(verb, *plain, **flags):
    return [sys.executable, str(ROOT / f"{verb}.py"), *arguments(plain, flags)]


def spawn(verb, *plain, env=None, **flags):
    """Run a command as a user does."""
    line = command_line(verb, *plain, **flags)
    return subprocess.run(
        line, input="", capture_output=True, encoding="utf-8", env=env, timeout=300
    )


def train(text, out_dir, **flags):
    call("train", "config/tiny.py", data=text, out_dir=out_dir, **SMALL | flags)
    return Run(Path(out_dir).absolute())


def tune(base, records, out_dir, **flags):
    small = dict(max_iters=20, batch_size=4, block_size=128, device="cpu", dtype="float32")
    call("train", "chat", init_from=base.folder, data=records, out_dir=out_dir, **small | flags)
    return Run(Path(out_dir).absolute())


def random_run(folder, kind="bpe", **design):
    t, run = tokenizer.train([*stories(50), "return 12345\n\n"], 330, kind), Run(folder)
    model = random_model(vocab_size=len(t), **design)
    settings = Settings(**vars(model.config))
    facts = {"shards_digest": None, "prepared": None}
    run.describe(settings, t, np.zeros(len(t), np.int64), facts)
    save_weights(run.final, model, {})
    return run


def same_weights(first, second):
    a, b = load_file(first.final), load_file(second.final)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def random_model(seed=0, **options):
    """With no weight at zero, so that every path shows in the logits."""
    torch.manual_seed(seed)
    sizes = dict(vocab_size=70, block_size=24, n_layer=2, n_head=4, n_embd=32)
    model = GPT(GPTConfig(**sizes | options)).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(name.endswith("norm.weight")), 0.2)
    return model


def plan_for(config, steps=100, **flags):
    """The plan of a run of this model on a CPU, with no data behind it."""
    asked = Settings(**dict(batch_size=4, dtype="float32") | flags)
    sizes = Sizes(
        model=config,
        rows=rows_of(asked, config.block_size),
        batch_size=asked.batch_size,
        gradient_accumulation_steps=asked.gradient_accumulation_steps,
    )
    machine = Machine(
        device=asked.device or "cpu",
        dtype=asked.dtype,
        micro_batch_size=asked.micro_batch_size or asked.batch_size,
        compile=bool(asked.compile),
        recompute=asked.recompute,
        parallel=asked.parallel or "",
        cache=asked.cache,
    )
    return make_plan(asked, sizes, machine, steps)


def summed_loss(model, *arrays, **named):
    """The next-token loss of a batch with these fields."""
    return next_token.loss(model, data.Batch(*arrays, **named))


def corpus_of(*paths, shares=(0.1, 0.1), cache="cache", **options):
    source = data.Source(name="text", paths=tuple(map(str, paths)), **options)
    return data.build_corpus([source], data.Places(Path(cache)), data.Shares(*shares))


def texts_by_split(corpus, name="text"):
    from slmkit.data.corpus import kept_documents

    found = {split: [] for split in data.SPLITS}
    for unit in corpus.units(name):
        for split, document in kept_documents(*unit):
            found[data.SPLITS[split]].append(document.text)
    return found


def hub_file(repository, name):
    """A file of a public model. The test is skipped where the hub cannot be reached."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {type(error).__name__}")


needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is absent")


@contextlib.contextmanager
def served(path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        sent = json.dumps(body).encode() if body else None
        with direct.open(f"http://127.0.0.1:{port}/{route}", sent, timeout=60) as response:
            return json.load(response)

    def ready():
        assert server.poll() is None
        try:
            return post("health")
        except OSError:
            return False

    exact = (
        "--threads 1 --parallel 1 --flash-attn off --cache-type-k f32 --cache-type-v f32".split()
    )
    line = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), *exact]
    with subprocess.Popen(line) as server:
        try:
            wait_for(ready)
            yield post
        finally:
            server.kill()


def whole_job(folder, text, started):
    os.chdir(folder)
    started.set()
    flags = dict(max_iters=12, checkpoint_interval=2, eval_interval=6, dropout=0.1, workers=1)
    train(text, "a run é", cache_dir="cache", **flags)
    if not Path("a.gguf").exists():
        call("export", out_dir="a run é", to="a.gguf")
