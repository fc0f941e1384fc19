"""The modelling code of an export that no stock class can hold: the project's own source, joined into one file."""

import ast
import dataclasses
import inspect

from normlab import __version__
from normlab.common.storage import Json
from normlab.configs import placements, registry
from normlab.configs.schema import ModelConfig
from normlab.hf.export import transformers_model
from normlab.model import attention, decoder, norms, roles

MODULE = "modeling_normlab"
ARCHITECTURE = transformers_model.NormlabForCausalLM.__name__
_HEADER = f'''"""The decoder of normlab {__version__}, joined from its source. MIT licence."""

from types import SimpleNamespace as ModelConfig
'''


def modelling_code() -> str:
    parts = [_HEADER]
    for module in (placements, registry, roles, norms, attention, decoder, transformers_model):
        source = inspect.getsource(module)
        lines = source.splitlines(keepends=True)
        for node in reversed(ast.parse(source).body):
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith("normlab."):
                del lines[node.lineno - 1 : node.end_lineno]
        parts.append("".join(lines))
    return "\n\n".join(parts)


def settings(config: ModelConfig) -> Json:
    """Its config.json. The schema stays at home, so what the schema computes is written out."""
    computed = {name: getattr(config, name) for name, item in vars(ModelConfig).items() if isinstance(item, property)}
    del computed["layouts"]
    computed["layout"] = dataclasses.asdict(config.layout)
    computed["block_layouts"] = list(map(dataclasses.asdict, config.block_layouts))
    return {
        "architectures": [ARCHITECTURE],
        "model_type": transformers_model.NormlabConfig.model_type,
        "auto_map": {"AutoConfig": f"{MODULE}.NormlabConfig", "AutoModelForCausalLM": f"{MODULE}.{ARCHITECTURE}"},
        "hidden_size": config.d_model,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.kv_heads,
        "max_position_embeddings": config.seq_len,
        "use_cache": True,
        "normlab": config.model_dump(mode="json") | computed,
    }
