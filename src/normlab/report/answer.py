"""The top of a page: what to do, how far to trust it, and the command that does it."""

import glob
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from normlab.configs.loading import merge, nest
from normlab.configs.parsing import to_yaml
from normlab.configs.schema import RunConfig, SourceEntry
from normlab.studies.recommendation import Trust
from normlab.util.files import Settings

WEB_FOLDER = Path(__file__).with_name("web")
TRUST_LABELS = {"sure": "Sure", "likely": "Fairly sure", "unsure": "Not sure", "guess": "A guess", "none": "No answer"}
_NO_PATHS = ("builtin", "bpe", "char", "byte")


@dataclass(frozen=True)
class Answer:
    subject: str
    headline: str
    trust: Trust
    trust_text: str
    commands: dict[str, str]  # these three by their headings
    details: dict[str, str]
    links: dict[str, str] = field(default_factory=dict)
    claim: str = ""  # what the trust is in, where that is less than the headline

    @property
    def trust_label(self) -> str:
        return f"{TRUST_LABELS[self.trust]} {'' if self.trust in ('guess', 'none') else self.claim}".strip()


def render(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(WEB_FOLDER)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(css=web_file("report.css"), **values)


def web_file(name: str) -> str:
    return (WEB_FOLDER / name).read_text(encoding="utf-8")


def launch_command(config_path: Path) -> str:
    """It works in any folder, on every GPU of the machine or on its CPU."""
    return shlex.join(["deepspeed", "--module", "normlab.train", "--config", str(config_path.absolute())])


def portable_yaml(config: RunConfig, out_dir: Path, changes: Settings | None = None) -> str:
    """The config with whole paths, so that it means the same from any working folder."""
    settings: Settings = merge(config.model_dump(mode="json"), nest(changes or {})) | {
        "out_dir": str(out_dir.absolute())
    }
    paths = {"data": ("source", "tokenizer", "validation"), "train": ("tasks", "start_from", "weights_from")}
    for section, keys in paths.items():
        settings[section] |= {key: _whole_paths(settings[section][key]) for key in keys}
    return to_yaml(settings | {"plugins": _whole_paths(settings["plugins"])})


def _whole_paths(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_whole_paths, value))
    if isinstance(value, dict) and value.keys() == SourceEntry.model_fields.keys():
        return value | {"path": _whole_paths(value["path"])}
    if isinstance(value, dict):
        return {name: _whole_paths(each) for name, each in value.items()}
    if value is None or value in _NO_PATHS:
        return value
    # A file, a folder, a glob, or the prefix of Megatron's two files. Anything else is a name on the Hub.
    is_here = Path(value).exists() or Path(f"{value}.bin").exists() or any(glob.iglob(value, recursive=True))  # noqa: PTH207
    return str(Path(value).absolute()) if is_here else value
