"""The models again, from their papers' equations, on bare tensors and with none of normlab's code."""

import math

import torch


def reference_logits(config, weights, tokens):
    w = {name: tensor.double() for name, tensor in weights.items()}
    length, width, depth = tokens.size(1), config.d_model, config.n_layer
    size = width // config.n_head
    wider = width / config.mup_base_width if config.mup else 1
    deeper = depth / config.mup_base_depth if config.mup and config.mup_base_depth else 1

    def norm(x, name):
        if config.norm == "layernorm":
            x = x - x.mean(-1, keepdim=True)
        x = x / torch.sqrt((x * x).mean(-1, keepdim=True) + config.norm_eps)
        return x * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def rope(x):  # each pair of channels is a complex number, turned by position × frequency
        frequencies = config.rope_theta ** (-2 * torch.arange(size // 2).double() / size)
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * torch.arange(length)[:, None] * frequencies)
        return torch.cat([turned.real, turned.imag], -1)

    def attention(x, name):
        q, k, v = (linear(x, f"{name}.{part}") for part in ("query", "key", "value"))
        if config.qk_norm == "full":
            q, k = norm(q, f"{name}.query_norm"), norm(k, f"{name}.key_norm")
        q, k, v = (each.split(size, -1) for each in (q, k, v))
        heads = []
        for head, query in enumerate(q):
            key, value = k[head * len(k) // len(q)], v[head * len(k) // len(q)]
            if config.qk_norm == "head":
                query, key = norm(query, f"{name}.query_norm"), norm(key, f"{name}.key_norm")
            if config.position == "rope":
                query, key = rope(query), rope(key)
            scores = (query @ key.mT / (size if config.mup else math.sqrt(size))).exp().tril()
            gain = w[f"{name}.head_gain"][head] if config.placement == "normformer" else 1
            heads.append(gain * scores / scores.sum(-1, keepdim=True) @ value)
        return linear(torch.cat(heads, -1), f"{name}.out")

    def mlp(x, name):
        h = linear(x, f"{name}.up")
        if config.mlp == "swiglu":
            gate = linear(x, f"{name}.gate")
            h = gate / (1 + torch.exp(-gate)) * h
        else:
            smooth = h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) / 2
            h = {
                "gelu_tanh": smooth,
                "gelu": h * (1 + torch.erf(h / math.sqrt(2))) / 2,
                "relu": h * (h > 0),
                "relu2": h * h * (h > 0),
            }[config.mlp]
        return linear(norm(h, f"{name}.hidden_norm") if config.placement == "normformer" else h, f"{name}.down")

    def sublayer(x, layer, kind):
        name = f"blocks.{layer - 1}.{kind}"

        def f(x):
            return (attention if kind == "attention" else mlp)(x, f"{name}.branch")

        def n(x, site):
            return norm(x, f"{name}.{site}_norm")

        if deeper != 1:  # after any norm on the branch's output
            return {
                "pre": lambda: x + f(n(x, "input")) / deeper,
                "peri": lambda: x + n(f(n(x, "input")), "output") / deeper,
            }[config.placement]()
        match config.placement:
            case "post":
                return n(x + f(x), "sum")
            case "pre":
                return x + f(n(x, "input"))
            case "sandwich" | "peri":
                return x + n(f(n(x, "input")), "output")
            case "output":
                return x + n(f(x), "output")
            case "deepnorm":
                return n((2 * depth) ** 0.25 * x + f(x), "sum")
            case "normformer":
                return x + (n(f(n(x, "input")), "output") if kind == "attention" else f(n(x, "input")))
            case "mix":
                return n(x + f(x), "sum") if layer <= depth // 4 else x + f(n(x, "input"))
            case "scaled":
                return x + f(n(x, "input") / math.sqrt(layer))
            case "rezero":
                return x + w[f"blocks.{layer - 1}.residual_gain"] * f(x)
            case "tfixup":
                return x + f(x)
            case "plain":
                return f(x)
            case "anchored":  # the row that docs/placements.md adds
                return n(2 * depth * x + f(n(x, "input")), "sum")

    x = w["embed.weight"][tokens]
    if config.position == "learned":
        x = x + w["positions.weight"][:length]
    if config.placement == "tfixup":
        x = x * math.sqrt(width)
    if config.placement == "peri" if config.embed_norm is None else config.embed_norm:
        x = norm(x, "embed_norm")
    for layer in range(1, depth + 1):
        x = sublayer(sublayer(x, layer, "attention"), layer, "mlp")
    if config.placement not in ("post", "deepnorm", "rezero", "tfixup", "plain", "anchored"):
        x = norm(x, "final_norm")
    logits = x @ w["embed.weight" if config.tie_embeddings else "head.weight"].T / wider
    return config.logit_softcap * torch.tanh(logits / config.logit_softcap) if config.logit_softcap else logits
