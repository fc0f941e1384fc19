"""YAML and JSON as people write them, into plain mappings."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import hjson
import yaml

from normlab.common.errors import InputError
from normlab.common.storage import Json

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # aliases can unfold a short file into billions of values
_JSON_COMMENT = re.compile(r"(^|[\s,{\[])(//|/\*)")


class _Loader(yaml.SafeLoader):
    """YAML 1.2's plain values: 3e-4 is a number, 010 is ten, and neither a date nor 1:30 is special."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes what either YAML 1.1 or the loader above would not read back as text."""


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d[\d_]*",
    "float": r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"^(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def to_yaml(content: Json) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_value(text: str, where: str) -> Any:
    """One YAML value, within the limits. `where` names it in errors."""
    try:
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise InputError(f"{where}{line}: {error.problem}. Mend the YAML; indent with spaces.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where} is not YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise _too_nested(where) from None
    return _within_limits(value, where)


def read_mapping(path: Path) -> Json:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a config. A corpus goes in data.source.")
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
    content = parse_value(_json_as_yaml(text, path), str(path))
    if content is None:
        raise InputError(f"{path} is empty. Give it settings such as `model: {{placement: pre}}`, or `{{}}` for none.")
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` settings, such as `model: {{placement: pre}}`.")
    return {str(key): value for key, value in content.items()}


def _json_as_yaml(text: str, path: Path) -> str:
    """JSON is YAML but for tabs, and for the comments that DeepSpeed's parser allows. Other text is left as it is."""
    try:
        json.loads(text)
        return text.replace("\t", " ")
    except (ValueError, RecursionError):
        if path.suffix in (".yaml", ".yml") or not (_JSON_COMMENT.search(text) or "\t" in text):
            return text

    def once_each(pairs: list[tuple[str, Any]]) -> Json:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f"{path}: {repeated[0]} is set twice. Remove one.")
        return dict(pairs)

    try:
        return json.dumps(hjson.loads(text, object_pairs_hook=once_each), ensure_ascii=False)
    except hjson.HjsonDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}. Mend the JSON.") from None
    except (ValueError, IndexError, OverflowError):
        raise InputError(f"{path} is cut short, or holds a number that is too large. Mend the JSON.") from None
    except RecursionError:
        raise _too_nested(str(path)) from None


def _too_nested(where: str) -> InputError:
    return InputError(f"{where} is past the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values. Flatten it.")


def _within_limits(value: Any, where: str) -> Any:
    level = [value]
    count = 0
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        count += sum(map(len, containers))
        if count > MAX_VALUES:
            break
        level = [child for container in containers for child in container]
        if not level:
            return value
    raise _too_nested(where)
