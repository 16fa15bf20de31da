"""The GPT again, in float64 numpy, one head and one position at a time."""

import numpy as np


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _silu(x):
    return x / (1 + np.exp(-x))


FUNCTIONS = dict(swiglu=_silu, silu=_silu, geglu=_gelu, gelu=_gelu)
FUNCTIONS |= dict(relu=lambda x: x.clip(0), relu2=lambda x: x.clip(0) ** 2)


def logits(model, ids):
    c, w = model.config, {k: v.double().numpy() for k, v in model.state_dict().items()}
    size = c.n_embd // c.n_head

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x, name, centre=c.norm == "layernorm"):
        x = x - x.mean(-1, keepdims=True) * centre
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + c.norm_eps)
        return x * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)

    def place(x, position, name):
        x = norm(x, name, centre=False) if c.qk_norm else x
        if c.positions != "rotary":
            return x
        angle = position / c.rope_theta ** (np.arange(size // 2) * 2 / size)
        turned = (x[: size // 2] + 1j * x[size // 2 :]) * np.exp(1j * angle)
        return np.concatenate([turned.real, turned.imag])

    x = w["embedding.weight"][ids]
    if c.positions == "learned":
        x = x + w["position_embedding.weight"][: len(ids)]
    if c.positions == "sinusoidal":
        x = x * np.sqrt(c.n_embd) if c.tie_head else x
        for t, i in np.ndindex(x.shape):
            x[t, i] += (np.sin, np.cos)[i % 2](t / c.rope_theta ** (i // 2 * 2 / c.n_embd))
    for block in (f"blocks.{layer}" for layer in range(c.n_layer)):
        h, at = norm(x, f"{block}.attention_norm"), f"{block}.attention"
        q, k, v = (
            linear(h, f"{at}.{name}").reshape(len(ids), -1, size)
            for name in ("query", "key", "value")
        )
        mixed = np.zeros_like(q)
        for t, head in np.ndindex(q.shape[:2]):
            shared = head // (c.n_head // k.shape[1])
            query = place(q[t, head], t, f"{at}.query_norm")
            keys = np.array([place(k[s, shared], s, f"{at}.key_norm") for s in range(t + 1)])
            weights = np.exp(keys @ query / np.sqrt(size))
            mixed[t, head] = weights @ v[: t + 1, shared] / weights.sum()
        x = x + linear(mixed.reshape(len(ids), -1), f"{at}.output")
        h, function = norm(x, f"{block}.mlp_norm"), FUNCTIONS[c.activation]
        up = linear(h, f"{block}.mlp.up")
        gated = c.activation in ("swiglu", "geglu")
        hidden = function(linear(h, f"{block}.mlp.gate")) * up if gated else function(up)
        x = x + linear(hidden, f"{block}.mlp.output")
    head = w["embedding.weight" if c.tie_head else "head.logits.weight"]
    return norm(x, "head.norm") @ head[: c.vocab_size].T
