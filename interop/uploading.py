"""Putting an export on the Hugging Face hub: private unless asked, and never over anything."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from slmkit.common.errors import UserError
from slmkit.common.messages import say

CARD = "README.md"
_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:/([\w.-]+\.gguf))?/?", re.IGNORECASE | re.ASCII)


class Repository(NamedTuple):
    name: str  # as NAME/REPO
    public: bool


def read_address(address: str) -> tuple[str, str | None]:
    """The repository, and the name of a GGUF file in it, if one is given."""
    match = _ADDRESS.fullmatch(address)
    if not match or match[1].startswith(("datasets/", "spaces/")):
        raise UserError(f"{address} should read hf://NAME/REPO or hf://NAME/REPO/FILE.gguf")
    return match[1], match[2]


@contextmanager
def _explained(repository: Repository) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # which errors its HTTP client raises varies by version
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            reason = "the hub refused. Check the name, and that your token may write there"
        raise UserError(f"could not upload to {repository.name}: {reason}") from None


def check_repository(repository: Repository, files: list[str]) -> tuple[str | None, list[str]]:
    """Refuse one that cannot take these `files`. Returns its last commit, and what it holds."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.errors import RepositoryNotFoundError

    if not get_token():
        raise UserError("uploading needs a token: log in with `hf auth login`, or set HF_TOKEN")
    with _explained(repository):
        try:
            info = HfApi().model_info(repository.name)
        except RepositoryNotFoundError:
            return None, []
    if not (info.private or repository.public):
        raise UserError(f"{repository.name} is public; add --public if anyone may have this model")
    if info.private and repository.public:
        raise UserError(
            f"{repository.name} is private, and may hold more than this model. "
            "Leave out --public, or make it public on the hub first"
        )
    held = [file.rfilename for file in info.siblings or ()]
    if taken := sorted(set(files) & set(held)):
        raise UserError(f"{repository.name} already has {taken[0]}; choose another --to")
    return info.sha, held


def upload(folder: Path, repository: Repository) -> None:
    """All of its files in one commit, so that nobody loads half of a model."""
    from huggingface_hub import CommitOperationAdd, HfApi

    hub, files = HfApi(), sorted(path.name for path in folder.iterdir() if path.name != CARD)
    with _explained(repository):
        if check_repository(repository, files)[0] is None:
            hub.create_repo(repository.name, private=not repository.public)
        commit, held = check_repository(repository, files)  # as the hub has really made it
        if CARD in held:
            say(f"{repository.name} keeps its own {CARD}")
        else:
            files.append(CARD)
        additions = [CommitOperationAdd(name, folder / name) for name in files]
        done = hub.create_commit(
            repository.name, additions, commit_message="Upload with slmkit", parent_commit=commit
        )
    say(f"uploaded to {done.repo_url}, which is {'public' if repository.public else 'private'}")
