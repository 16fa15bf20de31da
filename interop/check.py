"""Trying an export in transformers, which catches an edit to model/ that no stock model has."""

from importlib.util import find_spec
from pathlib import Path

import torch

from slmkit.common.errors import UserError
from slmkit.common.messages import say
from slmkit.model import GPT
from slmkit.tokenizer import Tokenizer

from .architectures import to_stock
from .vocabulary import PROBE


@torch.inference_mode()
def check_export(model: GPT, tokenizer: Tokenizer, folder: Path | None = None) -> None:
    """Compare with what `folder` holds, or else with the stock model that a GGUF is made from."""
    if not find_spec("transformers"):
        say("transformers is not installed, so the export was not checked against it")
        return
    import transformers

    transformers.logging.disable_progress_bar()
    ids = tokenizer.encode_prompt(PROBE)
    if folder:
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        if theirs(PROBE, verbose=False).input_ids != ids:
            raise UserError("transformers reads the tokenizer differently; nothing was written")
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    else:
        config, tensors = to_stock(model)
        kind = getattr(transformers, config["architectures"][0])
        no_ids = {"bos_token_id": None, "eos_token_id": None}
        stock = kind.from_pretrained(
            None, config=kind.config_class(**config | no_ids), state_dict=tensors
        )
    length = min(model.config.block_size, 1024)
    batch = torch.tensor([(ids * length)[:length]])
    ours = model(batch)
    error = (stock(batch).logits - ours).abs().max().item()
    if not error < 1e-4 * max(10, ours.abs().max().item()):
        raise UserError(
            f"transformers' logits differ by {error:.1e}; was model/ edited? Nothing was written"
        )
    say(f"checked with transformers: logits within {error:.0e}")
