"""The commands as a user meets them: real processes, and the installed wheel."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from helpers import ROOT, command_line, spawn

VERBS = sorted(path.stem for path in ROOT.glob("*.py") if path.stem not in ("cli", "slmkit"))


@pytest.mark.parametrize("verb", VERBS)
def test_help_answers_without_torch(verb):
    done = spawn(verb, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and f"python {verb}.py" in done.stdout
    assert " numpy\n" in done.stderr and " torch\n" not in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (["train", "config/nope.py"], "no config file config/nope.py"),
        (["prepare", "config/tiny.py", "--data=nope"], "nope: no such file"),
        (["sample"], "there is no trained run in out"),
        (["sample", "--temperature=-1"], "temperature must be 0 or more"),
        (["vocab", "show", "--tokenizer=nope", "--text=a"], "nope is neither a kind"),
    ],
)
def test_a_mistake_is_one_line_on_stderr(line, message):
    done = spawn(*line)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_a_closed_pipe_ends_sampling_quietly(trained):
    line = command_line("sample", out_dir=trained.folder, max_new_tokens=20)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_the_wheel_trains_and_samples_outside_the_checkout():
    def run(*line, **options):
        done = subprocess.run(line, capture_output=True, encoding="utf-8", **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", os.getcwd(), cwd=ROOT)
    (wheel,) = Path().glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"slmkit"}
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target=a é", wheel)
    env = os.environ | {"PYTHONPATH": str(Path("a é").absolute()), "HF_HUB_OFFLINE": "1"}
    slmkit = Path("a é", Path(sysconfig.get_path("scripts")).name, "slmkit")
    assert "tiny-001" in run(slmkit, "train", "config/tiny.py", "--max_iters=1", env=env)
    assert run(slmkit, "sample", "--start=Once", "--max_new_tokens=5", env=env).startswith("Once")
    assert "\nslmkit sample --chat" in run(slmkit, "sample", "--help", env=env)
    libraries = "import slmkit.data, slmkit.tokenizer; from slmkit.model import GPTConfig"
    run(sys.executable, "-c", libraries, env=env)
