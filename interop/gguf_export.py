"""A run as one GGUF file, for llama.cpp and Ollama."""

import json
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from slmkit.common.errors import UserError
from slmkit.inference.completion import end_ids
from slmkit.model import GPT, GPTConfig
from slmkit.model.positions import rate_factors
from slmkit.runs.run import Run
from slmkit.tokenizer import Tokenizer
from slmkit.tokenizer.bpe import PATTERN
from slmkit.tokenizer.reserved import FIM_TOKENS

from .architectures import is_transposed, refuse, to_stock
from .check import check_export
from .token_tables import without_tables
from .vocabulary import to_library

# llama.cpp fixes each architecture's activation.
ACTIVATIONS = {"arcee": "relu2", "gpt2": "gelu"} | dict.fromkeys(
    ("qwen2", "qwen3", "llama"), "swiglu"
)
# Its names for the split patterns that it knows. Llama 3 keeps up to three digits together.
SPLITS = {PATTERN: "qwen2", PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"): "llama-bpe"}
PRECISIONS = {
    "f32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def _split_name(spec: dict[str, Any]) -> str | None:
    """llama.cpp's name for the way that a tokenizer.json splits text, if it has one."""
    splitter = spec["pre_tokenizer"] or {}
    *before, last = splitter.get("pretokenizers", [splitter])
    # Qwen's tokenizers compose accents first. llama.cpp does not, as docs/export.md says.
    plain = spec["model"]["type"] == "BPE" and spec["normalizer"] in (None, {"type": "NFC"})
    if not plain or last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return None
    if not last["use_regex"]:
        return SPLITS.get(before[0].get("pattern", {}).get("Regex")) if len(before) == 1 else None
    if before == [{"type": "Digits", "individual_digits": True}]:
        return "smollm"
    return None if before else "gpt-2"


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    library = to_library(tokenizer)
    spec, opening = json.loads(library.to_str()), tokenizer.postprocessor.prompt.split()
    if not (split := _split_name(spec)):
        raise UserError(
            f"tokenizer={tokenizer.kind} is in the way: llama.cpp does not split text as it does"
        )
    if opening not in (["A"], [tokenizer.roles.get("bos"), "A"]):
        raise UserError("the tokenizer's prompt template is in the way: llama.cpp adds only BOS")
    types = [gguf.TokenType.NORMAL] * len(tokenizer)
    for index, added in library.get_added_tokens_decoder().items():
        types[index] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list([str(library.id_to_token(index)) for index in range(len(tokenizer))])
    writer.add_token_types(types)
    # It insists on a merge; this one never applies, since no token is a bare newline character.
    writer.add_token_merges([" ".join(merge) for merge in spec["model"]["merges"]] or ["\n \n"])
    writer.add_add_bos_token(len(opening) == 2)
    writer.add_add_eos_token(False)
    for role in ("bos", "eos", "pad", "unk"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    keys = gguf.Keys.Tokenizer
    for key, token in zip(
        (keys.FIM_PRE_ID, keys.FIM_SUF_ID, keys.FIM_MID_ID), FIM_TOKENS, strict=True
    ):
        if token in tokenizer.ids:
            writer.add_uint32(key, tokenizer.ids[token])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
        writer.add_eot_token_id(end_ids(tokenizer)[0])


def _interleave(weight: Tensor, head_size: int) -> Tensor:
    """For Llama, llama.cpp rotates neighbouring channels, not channel i with i + D/2."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _add_rope_scaling(writer: gguf.GGUFWriter, config: GPTConfig, architecture: str) -> None:
    if config.rope_scaling == "llama3":
        if architecture != "llama":
            refuse(
                config, "rope_scaling", "qk_norm" if config.qk_norm else "activation", "llama.cpp"
            )
        writer.add_tensor("rope_freqs.weight", (1 / rate_factors(config)).float().numpy())
    elif config.rope_scaling:
        writer.add_rope_scaling_type(gguf.RopeScalingType(config.rope_scaling))
        writer.add_rope_scaling_factor(config.rope_factor)
        if config.rope_original_context:
            writer.add_rope_scaling_orig_ctx_len(config.rope_original_context)


def export_gguf(run: Run, model: GPT, path: Path, precision: str) -> None:
    config, tensors = to_stock(model)
    c = without_tables(model.config)
    architecture = config["model_type"]
    if c.activation != ACTIVATIONS[architecture]:
        refuse(c, "activation", "positions", "llama.cpp")
    if c.bias and architecture == "arcee":
        refuse(c, "bias", "activation", "llama.cpp")
    widths = {"n_embd": model.config.n_embd, "n_hidden": c.hidden_size}
    for setting, size in (widths | {"n_head x head_dim": c.n_head * c.head_size}).items():
        if precision == "q8_0" and size % 32:
            raise UserError(f"{setting}={size} is in the way: q8_0 needs a multiple of 32; try f16")

    writer, (tensor_type, file_type) = gguf.GGUFWriter(path, architecture), PRECISIONS[precision]
    writer.add_name(run.name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(c.block_size)
    writer.add_block_count(c.n_layer)
    writer.add_embedding_length(c.n_embd)
    writer.add_feed_forward_length(c.hidden_size)
    writer.add_head_count(c.n_head)
    if architecture == "gpt2":
        writer.add_layer_norm_eps(c.norm_eps)
    else:
        writer.add_head_count_kv(c.kv_heads)
        writer.add_key_length(c.head_size)
        writer.add_value_length(c.head_size)
        writer.add_layer_norm_rms_eps(c.norm_eps)
        writer.add_rope_freq_base(c.rope_theta)
        _add_rope_scaling(writer, c, architecture)
    _add_tokenizer(writer, run.tokenizer)
    check_export(model, run.tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], c.n_layer)
    for name, tensor in tensors.items():
        if architecture in ("llama", "arcee") and (".q_proj" in name or ".k_proj" in name):
            tensor = _interleave(tensor, c.head_size)
        array = (tensor.T if is_transposed(name) else tensor).contiguous().numpy()
        kind = tensor_type if array.ndim == 2 and "wpe" not in name else PRECISIONS["f32"][0]
        their_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert their_name
        writer.add_tensor(their_name, gguf.quantize(array, kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
