"""An export's README.md."""

import html
import re

from normlab import __version__
from normlab.training.pretrained import Pretrained

_FACTS = {
    "params": "Parameters",
    "step": "Step",
    "tokens": "Tokens seen",
    "optimizer": "Optimizer",
    "lr": "Peak learning rate",
    "schedule": "Schedule",
    "warmup_steps": "Warmup steps",
    "seed": "Seed",
    "precision": "Trained in",
    "data": "Data",
    "val_loss": "Validation loss at this step, nats per token",
    "unigram_loss": "Unigram loss",
    "verdict": "The run's verdict",
    "data_sha256": "SHA-256 of the tokens",
}


def model_card(source: Pretrained, architecture: str, reason: str, has_own_code: bool, difference: float) -> str:
    config = source.config
    rows = {
        "Placement": config.placement,
        "Norm": config.norm,
        "Init": config.init_scheme,
        "Blocks, width, heads": f"{config.n_layer}, {config.d_model}, {config.n_head}",
        "Context": config.seq_len,
        "Tokenizer": f"{source.tokenizer.kind}, {source.tokenizer.vocab_size:,} entries",
    } | {title: source.facts[key] for key, title in _FACTS.items() if source.facts.get(key) is not None}
    table = "\n".join(f"| {title} | {_cell(value)} |" for title, value in rows.items())
    trust = ", trust_remote_code=True" * has_own_code
    return f"""---
library_name: transformers
pipeline_tag: text-generation
tags: [normlab]
---

# A language model from normlab {__version__}

It continues text. normlab has not tuned it to follow instructions, or tested it for safety.

| | |
|---|---|
{table}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER{trust})
model = AutoModelForCausalLM.from_pretrained(FOLDER{trust})
print(tokenizer.decode(model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=8)[0]))
```

The class is `{architecture}`: {_cell(reason)}. When it was exported, its logits in transformers were within
{difference:.1e} of the checkpoint's.
"""


def _cell(value: object) -> str:
    """Users' text stays text in Markdown."""
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
    return re.sub(r"[\\`*\[\]|]", r"\\\g<0>", html.escape(" ".join(str(value).split()), quote=False))
