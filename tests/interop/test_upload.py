"""Uploads by the real huggingface_hub, to a stand-in for the hub on loopback."""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import slmkit
from helpers import call, chats, tune, write_lines
from slmkit.common.errors import UserError


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, content=None, **headers):
        body = json.dumps(content or {}).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        if not (repository := self.server.repositories.get(name)):
            return self.answer(404, X_Error_Code="RepoNotFound")
        siblings = [{"rfilename": file} for file in repository["files"]]
        about = dict(id=name, private=repository["private"], siblings=siblings)
        self.answer(200, about | {"sha": f"{len(siblings):040}"})

    def do_PUT(self):
        content = self.body()
        self.server.large_files[hashlib.sha256(content).hexdigest()] = content
        self.answer(200)

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.headers["Authorization"] != "Bearer may-write":
            return self.answer(403)
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            hub.repositories[name] = dict(private=private and not hub.ignores_privacy, files={})
            return self.answer(200, {"url": f"{hub.url}/{name}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            for file in files:
                large = file["path"].endswith((".safetensors", ".gguf"))
                file |= dict(uploadMode="lfs" if large else "regular", shouldIgnore=False)
            return self.answer(200, {"files": files})
        if self.path.endswith("/objects/batch"):
            action = {"actions": {"upload": {"href": f"{hub.url}/large"}}}
            return self.answer(200, {"objects": [o | action for o in json.loads(body)["objects"]]})
        if commit := re.match("/api/models/(.+)/commit/main", self.path):
            return self.commit(commit[1], [json.loads(line)["value"] for line in body.splitlines()])
        self.answer(200 if self.path == "/api/validate-yaml" else 404)

    def commit(self, name, lines):
        hub, (header, *added) = self.server, lines
        files = hub.repositories[name]["files"]
        if hub.commits_fail or header["parentCommit"] != f"{len(files):040}":
            return self.answer(412)
        for file in added:
            small = "content" in file
            content = base64.b64decode(file["content"]) if small else hub.large_files[file["oid"]]
            files[file["path"]] = content
        self.answer(200, {"commitUrl": f"{hub.url}/{name}/commit/1", "commitOid": "1"})

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.large_files = {}, {}
        server.ignores_privacy = server.commits_fail = False
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # the stand-in speaks Git LFS
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no token here")
        monkeypatch.setenv("HF_TOKEN", "may-write")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_an_upload_is_private_and_transformers_loads_what_arrived(hub, trained):
    from transformers import AutoModelForCausalLM

    assert call("export", out_dir=trained.folder, to="hf://ada/boats") == "hf://ada/boats\n"
    assert hub.repositories["ada/boats"]["private"] and not os.listdir()
    for name, content in hub.repositories["ada/boats"]["files"].items():
        Path(name).write_bytes(content)
        assert str(trained.folder.parent).encode() not in content
    assert 'model="ada/boats"' in Path("README.md").read_text()
    ids = torch.tensor([trained.tokenizer.encode("Ada hid the boat")])
    theirs = AutoModelForCausalLM.from_pretrained(".")(ids).logits
    ours = trained.load_model()(ids)[..., : theirs.size(-1)]
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)


def test_gguf_files_join_a_repository_whose_card_stays(hub, trained):
    lm = slmkit.load(trained.folder)
    assert lm.export("hf://ada/boats/a.gguf", public=True) == "hf://ada/boats/a.gguf"
    lm.export("hf://ada/boats", format="gguf", precision="f16", public=True)
    repository = hub.repositories["ada/boats"]
    assert not repository["private"]
    assert sorted(repository["files"]) == ["README.md", "a.gguf", "boats-f16.gguf"]
    assert repository["files"]["a.gguf"] == lm.export("a.gguf").read_bytes()
    assert b"-hf ada/boats -hff a.gguf" in repository["files"]["README.md"]


def test_an_adapter_is_uploaded_alone(hub, trained):
    run = tune(trained, write_lines("chats.jsonl", chats(20)), "run", lora_rank=2, max_iters=2)
    call("export", out_dir=run.folder, to="hf://ada/adapter", format="peft")
    weights = [name for name in hub.repositories["ada/adapter"]["files"] if "safetensors" in name]
    assert weights == ["adapter_model.safetensors"]


@pytest.mark.parametrize(
    "private, held, flags, message",
    [
        (False, "LICENSE", {}, "is public; add --public"),
        (True, "LICENSE", {"public": True}, "is private"),
        (True, "model.safetensors", {}, "already has model.safetensors"),
        (True, "tokenizer.json", {}, "already has tokenizer.json"),
        (True, "LICENSE", {"to": "hf://ada"}, "should read hf://NAME/REPO"),
        (True, "LICENSE", {"to": "hf://datasets/ada/boats"}, "should read hf://NAME/REPO"),
        (True, "LICENSE", {"to": "hf://ada/boats/a.gguf", "format": "hf"}, "cannot hold"),
        (True, "LICENSE", {"to": "folder", "public": True}, "public is for an upload"),
    ],
)
def test_a_refusal_changes_nothing(hub, trained, private, held, flags, message):
    hub.repositories["ada/boats"] = dict(private=private, files={held: b"theirs"})
    with pytest.raises(UserError, match=message):
        call("export", out_dir=trained.folder, **{"to": "hf://ada/boats"} | flags)
    assert hub.repositories == {"ada/boats": dict(private=private, files={held: b"theirs"})}
    assert not hub.large_files and not os.listdir()


def test_nothing_goes_to_a_new_repository_that_turns_out_public(hub, trained):
    hub.ignores_privacy = True
    with pytest.raises(UserError, match="is public"):
        call("export", out_dir=trained.folder, to="hf://ada/boats")
    assert not hub.large_files and not hub.repositories["ada/boats"]["files"]


def test_each_failure_is_explained_and_the_same_command_then_works(hub, trained, monkeypatch):
    for token, message in [("", "hf auth login"), ("reads", "may write"), ("may-write", "412")]:
        monkeypatch.setenv("HF_TOKEN", token)
        hub.commits_fail = True
        with pytest.raises(UserError, match=message):
            call("export", out_dir=trained.folder, to="hf://ada/boats")
    hub.commits_fail = False
    call("export", out_dir=trained.folder, to="hf://ada/boats")
    assert "model.safetensors" in hub.repositories["ada/boats"]["files"]
