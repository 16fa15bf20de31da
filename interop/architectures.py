"""Our GPT as a stock architecture of transformers, and the other way round."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from slmkit.common.errors import UserError
from slmkit.model import GPT, GPTConfig
from slmkit.model.positions import LLAMA3_TURNS, YARN_TURNS

from .token_tables import fold_tables, without_tables

ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu_new", "gelu": "gelu_new"}
ACTIVATIONS |= {name: name for name in ("relu", "relu2", "silu")}
CLASSES = {"qwen3": "Qwen3ForCausalLM", "llama": "LlamaForCausalLM", "arcee": "ArceeForCausalLM"}
CLASSES |= {"qwen2": "Qwen2ForCausalLM", "gpt2": "GPT2LMHeadModel"}
# What else a config.json may say of its rope scaling, with the only values that ours has.
ROPE_CONSTANTS: dict[str, dict[str, Any]] = {
    "linear": {},
    "llama3": {
        "low_freq_factor": float(LLAMA3_TURNS[0]),
        "high_freq_factor": float(LLAMA3_TURNS[1]),
    },
    "yarn": {
        "beta_slow": float(YARN_TURNS[0]),
        "beta_fast": float(YARN_TURNS[1]),
        "truncate": True,
    },
}

# Their name for a module, and the modules of ours that it stacks.
_LLAMA = {
    "model.embed_tokens": "embedding",
    "model.layers.N.input_layernorm": "blocks.N.attention_norm",
    "model.layers.N.self_attn.q_proj": "blocks.N.attention.query",
    "model.layers.N.self_attn.k_proj": "blocks.N.attention.key",
    "model.layers.N.self_attn.v_proj": "blocks.N.attention.value",
    "model.layers.N.self_attn.o_proj": "blocks.N.attention.output",
    "model.layers.N.self_attn.q_norm": "blocks.N.attention.query_norm",
    "model.layers.N.self_attn.k_norm": "blocks.N.attention.key_norm",
    "model.layers.N.post_attention_layernorm": "blocks.N.mlp_norm",
    "model.layers.N.mlp.gate_proj": "blocks.N.mlp.gate",
    "model.layers.N.mlp.up_proj": "blocks.N.mlp.up",
    "model.layers.N.mlp.down_proj": "blocks.N.mlp.output",
    "model.norm": "head.norm",
    "lm_head": "head.logits",
}
_GPT2 = {
    "transformer.wte": "embedding",
    "transformer.wpe": "position_embedding",
    "transformer.h.N.ln_1": "blocks.N.attention_norm",
    "transformer.h.N.attn.c_attn": " ".join(
        f"blocks.N.attention.{name}" for name in ("query", "key", "value")
    ),
    "transformer.h.N.attn.c_proj": "blocks.N.attention.output",
    "transformer.h.N.ln_2": "blocks.N.mlp_norm",
    "transformer.h.N.mlp.c_fc": "blocks.N.mlp.up",
    "transformer.h.N.mlp.c_proj": "blocks.N.mlp.output",
    "transformer.ln_f": "head.norm",
    "lm_head": "head.logits",
}
_LLAMA_SIZES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "num_key_value_heads": "n_kv_head",
    "intermediate_size": "n_hidden",
    "max_position_embeddings": "block_size",
    "rms_norm_eps": "norm_eps",
}
_GPT2_SIZES = {name: name for name in ("n_embd", "n_layer", "n_head")}
_GPT2_SIZES |= {
    "n_inner": "n_hidden",
    "n_positions": "block_size",
    "layer_norm_epsilon": "norm_eps",
}


def is_transposed(their_name: str) -> bool:
    """GPT-2 stores its blocks' matrices as (inputs, outputs)."""
    return ".c_" in their_name and their_name.endswith("weight")


def _names(architecture: str, layers: int) -> Iterator[tuple[str, list[str]]]:
    for theirs, ours in (_GPT2 if architecture == "gpt2" else _LLAMA).items():
        for layer in map(str, range(layers if "N" in theirs else 1)):
            for kind in ("weight", "bias"):
                modules = ours.replace("N", layer).split()
                yield f"{theirs.replace('N', layer)}.{kind}", [f"{name}.{kind}" for name in modules]


def refuse(
    config: GPTConfig, setting: str, together_with: str, target: str = "transformers"
) -> NoReturn:
    raise UserError(
        f"{setting}={getattr(config, setting)} is in the way: no architecture of {target} has it "
        f"with {together_with}={getattr(config, together_with)}, and an export must be exact"
    )


def _refuse_extras(config: GPTConfig, together_with: str, **more: bool) -> None:
    """GPT-2 and Qwen2 have no QK-norm, and their heads are together as wide as the model."""
    in_the_way = {"qk_norm": config.qk_norm, **more}
    in_the_way |= {"value_tables": config.value_tables > 0, "mlp_tables": config.mlp_tables > 0}
    in_the_way |= {"head_dim": config.n_head * config.head_size != config.n_embd}
    for setting, applies in in_the_way.items():
        if applies:
            refuse(config, setting, together_with)


def architecture_of(config: GPTConfig) -> str:
    if config.activation not in ACTIVATIONS:
        raise UserError(
            f"activation={config.activation} is in the way: if transformers has it, add its name "
            "there to ACTIVATIONS in interop/architectures.py"
        )
    if config.positions != "rotary":
        _refuse_extras(config, "positions", activation=config.gated, norm=config.norm == "rmsnorm")
        return "gpt2"
    if config.qkv_bias and not config.bias:
        _refuse_extras(config, "qkv_bias", activation=not config.gated)
        return "qwen2"
    if config.bias and (config.qk_norm or config.norm == "layernorm"):
        refuse(config, "bias", "qk_norm" if config.qk_norm else "norm")
    if config.qk_norm and not config.gated:
        refuse(config, "activation", "qk_norm")
    return "qwen3" if config.qk_norm else "llama" if config.gated else "arcee"


def _as_gpt2(model: GPT, weights: dict[str, Tensor]) -> None:
    """Fixed positions become a table, shared heads are repeated, and missing biases are zero."""
    c = model.config
    if c.positions == "sinusoidal":
        weights["position_embedding.weight"] = torch.stack([model.sin, model.cos], -1).flatten(1)
        weights["embedding.weight"] = weights["embedding.weight"] * c.n_embd ** (c.tie_head / 2)
    for name, weight in list(weights.items()):
        if name.endswith("weight") and name.startswith(("blocks.", "head.norm")):
            weights.setdefault(name.replace("weight", "bias"), torch.zeros(len(weight)))
    for name, weight in weights.items():
        if ".key." in name or ".value." in name:
            heads = weight.unflatten(0, (c.kv_heads, c.head_size))
            weights[name] = heads.repeat_interleave(c.n_head // c.kv_heads, 0).flatten(0, 1)


def to_stock(model: GPT) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config.json and the weights of a stock model that gives the same logits."""
    c, architecture, weights = model.config, architecture_of(model.config), model.state_dict()
    for name in ("embedding.weight", "head.logits.weight"):
        weights[name] = weights[name][: c.vocab_size]
    if architecture == "gpt2":
        _as_gpt2(model, weights)
    elif c.norm == "layernorm":
        # If all that is written to the residual stream has mean zero, LayerNorm is RMSNorm.
        for name, weight in weights.items():
            if name == "embedding.weight" or name.endswith("output.weight"):
                weights[name] = weight - weight.mean(int(name == "embedding.weight"), keepdim=True)
    if c.tables:
        fold_tables(c, weights)
        c = without_tables(c)
    tied = torch.equal(weights["embedding.weight"], weights["head.logits.weight"])
    if tied:
        del weights["head.logits.weight"]
    tensors = {}
    for theirs, ours in _names(architecture, c.n_layer):
        if ours[0] in weights:
            tensor = torch.cat([weights.pop(name) for name in ours])
            tensors[theirs] = (
                tensor.T.contiguous() if is_transposed(theirs) else tensor.contiguous()
            )
    if weights:
        raise UserError(f"the model has {min(weights)}, for which {architecture} has no place")

    sizes = vars(c) | {"n_kv_head": c.kv_heads, "n_hidden": c.hidden_size}
    config = {"architectures": [CLASSES[architecture]], "model_type": architecture}
    config |= {"vocab_size": c.vocab_size, "tie_word_embeddings": tied, "dtype": "float32"}  # type: ignore[dict-item]
    own: dict[str, Any]
    if architecture == "gpt2":
        own = {theirs: sizes[ours] for theirs, ours in _GPT2_SIZES.items()}
        own |= {"activation_function": ACTIVATIONS[c.activation]}
        own |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), c.dropout)
    else:
        own = {theirs: sizes[ours] for theirs, ours in _LLAMA_SIZES.items()}
        own |= {"hidden_act": ACTIVATIONS[c.activation], "head_dim": c.head_size}
        own |= {"rope_theta": c.rope_theta, "attention_bias": c.bias, "mlp_bias": c.bias}
    if c.rope_scaling:
        scaling = {"rope_type": c.rope_scaling, "factor": c.rope_factor}
        if c.rope_original_context:
            scaling["original_max_position_embeddings"] = c.rope_original_context
        own["rope_scaling"] = scaling | ROPE_CONSTANTS[c.rope_scaling]
    return config | own, tensors


def _rope_design(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.pop("rope_type", None) or rope.get("type") or "default"
    theta = float(rope.pop("rope_theta", None) or config.get("rope_theta") or 10_000)
    if kind == "default":
        return {"rope_theta": theta}
    if kind not in ROPE_CONSTANTS or not rope.get("factor"):
        raise UserError(f"its rope scaling, {kind}, has no counterpart in our model")
    context = rope.pop("original_max_position_embeddings", config["max_position_embeddings"])
    for name in sorted(rope.keys() - {"type", "factor"}):
        if rope[name] not in (None, ROPE_CONSTANTS[kind].get(name)):
            raise UserError(f"its rope scaling has {name}={rope[name]}, which our model lacks")
    return {
        "rope_theta": theta,
        "rope_scaling": kind,
        "rope_factor": float(rope["factor"]),
        "rope_original_context": None if kind == "linear" else context,
    }


def design_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Our settings for the model that a config.json describes."""
    kind = config.get("model_type")
    if kind not in (*CLASSES, "mistral"):
        raise UserError(
            f"model_type is {kind}; only {', '.join(CLASSES)} and mistral can be loaded"
        )
    gpt2 = kind == "gpt2"
    sizes = _GPT2_SIZES if gpt2 else _LLAMA_SIZES
    design = {ours: config[theirs] for theirs, ours in sizes.items() if config.get(theirs)}
    bias = gpt2 or (kind != "qwen2" and bool(config.get("attention_bias")))
    function = config.get(
        "activation_function" if gpt2 else "hidden_act", "gelu_new" if gpt2 else "silu"
    )
    gated, function = kind not in ("gpt2", "arcee"), function.replace("pytorch_tanh", "new")
    activations = [
        a for a, name in ACTIVATIONS.items() if name == function and a.endswith("glu") == gated
    ]
    unsupported = {
        f"activation {function}": not activations,
        "mlp_bias": not gpt2 and bool(config.get("mlp_bias")) != bias,
        "attention scaling": config.get("scale_attn_by_inverse_layer_idx")
        or not config.get("scale_attn_weights", True),
    }
    for name, applies in unsupported.items():
        if applies:
            raise UserError(f"its {name} has no counterpart in our model")
    if config.get("sliding_window") and config.get("use_sliding_window", kind == "mistral"):
        design["block_size"] = min(design["block_size"], config["sliding_window"])
    return design | {
        "activation": activations[0],
        "norm": "layernorm" if gpt2 else "rmsnorm",
        "positions": "learned" if gpt2 else "rotary",
        "qk_norm": kind == "qwen3",
        "bias": bias,
        "qkv_bias": kind == "qwen2",
        "head_dim": config.get("head_dim"),
        "tie_head": config.get("tie_word_embeddings", gpt2),
        **_rope_design(config),
    }


def from_stock(config: GPTConfig, tensors: Mapping[str, Tensor]) -> GPT:
    """Tokens that the stock model lacks, such as PAD, get the mean row."""
    model = GPT(config)
    wanted = dict(model.named_parameters())
    for theirs, ours in _names(architecture_of(config), config.n_layer):
        if ours[0] not in wanted:
            continue
        # A model saved without its head, as GPT-2 was, has no prefix.
        tensor = tensors.get(theirs, tensors.get(theirs.partition(".")[2]))
        if tensor is None:
            raise UserError(f"its weights lack {theirs}")
        tensor = tensor.T if is_transposed(theirs) else tensor
        for name, weight in zip(ours, tensor.chunk(len(ours)), strict=True):
            into = wanted[name].data
            if (
                name in ("embedding.weight", "head.logits.weight")
                and weight[0].shape == into[0].shape
            ):
                into[len(weight) :] = weight.mean(dim=0, dtype=torch.float32).to(weight.dtype)
                weight, into = weight[: len(into)], into[: len(weight)]
            if weight.shape != into.shape:
                raise UserError(f"its weights for {name} lack the shape that its config gives")
            into.copy_(weight)
    return model.eval()
