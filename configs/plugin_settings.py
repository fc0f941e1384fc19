"""Writing into a config which code its norm, block and optimizer stand for.

With those digests a config is plain data: it is checked, compared and reported on without executing anything.
"""

import dataclasses
import inspect
import logging
from typing import Any

from pydantic import ValidationError

from normlab.common.errors import InputError, suggest
from normlab.common.storage import Json
from normlab.configs import plugins
from normlab.configs.gathering import as_plugin_source
from normlab.configs.registry import BUILT_IN, TABLES, Kind, Plugin
from normlab.configs.schema import OptimConfig

log = logging.getLogger(__name__)

OPTIMIZER_SETTINGS = ("betas", "eps", "weight_decay", "momentum")


def with_plugins(settings: Json, executes: bool = True) -> Json:
    """A run's settings with the digests. Unless it `executes`, it knows only the plug-ins that were loaded before."""
    entries = settings.get("plugins") or []
    model = settings.get("model", {})
    optim = settings.get("optim", {})
    is_well_formed = isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)
    if not (is_well_formed and isinstance(model, dict) and isinstance(optim, dict)):
        return settings  # the schema says what is wrong

    entries = list(dict.fromkeys(map(plugins.located, entries)))
    found = map(plugins.load if executes else plugins.already_loaded, entries)
    listed = list({plugin.sha256: plugin for plugin in found if plugin}.values())
    _refuse_clashes(listed)
    chooser = _Chooser(listed, executes)
    changes: Json = {
        "model": _with_block(_with_norm(model, chooser), chooser),
        "optim": _with_optimizer(optim, chooser),
    }
    changes["plugins"] = entries
    return settings | {key: value for key, value in changes.items() if value or key in settings}


def settings_taken_by(optimizer: Any) -> Json:
    """Those `optim.` keys that the class names as arguments of the same kind, with its defaults where it has them."""
    taken: Json = {}
    for name, argument in inspect.signature(optimizer).parameters.items():
        if name in OPTIMIZER_SETTINGS and argument.default is argument.empty:
            taken[name] = None
        elif name in OPTIMIZER_SETTINGS and _fits_the_schema(name, argument.default):
            taken[name] = argument.default
    return taken


def _fits_the_schema(name: str, value: Any) -> bool:
    """Adafactor's eps is a pair, for one."""
    try:
        OptimConfig.model_validate({name: value})
    except ValidationError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class _Chooser:
    listed: list[Plugin]
    executes: bool

    def plugin_for(self, kind: Kind, name: str, key: str, pinned: Any) -> Plugin | None:
        """None leaves the name to the `pinned` digest, which the settings have already."""
        plugin = next((each for each in self.listed if (kind, name) in each.parts), None)
        if plugin is None and name in TABLES[kind] and (self.executes or not pinned):
            source = as_plugin_source(kind, name, TABLES[kind][name])
            plugin = plugins.load_source(source, f"{kind}_{name}.py")
        if plugin is None and not pinned:
            known = [*BUILT_IN[kind], *TABLES[kind]]
            known += [other for each in self.listed for its_kind, other in each.parts if its_kind == kind]
            raise InputError(f"{key} cannot be {name[:80]!r}. {suggest(name, known)}")
        if plugin and pinned and pinned not in [each.sha256 for each in (plugin, *self.listed)]:
            if not self.executes:
                return None
            raise InputError(
                f"{plugin.file_name} has changed since this config was written for its {kind} {name}. Name the run's "
                "copy, from its plugins/ folder, in `plugins:`; or remove the config's sha256 to take the new code."
            )
        return plugin


def _with_norm(model: Json, chooser: _Chooser) -> Json:
    name = model.get("norm", "rmsnorm")
    if not isinstance(name, str) or name in BUILT_IN["norm"]:
        return _without(model, "norm_sha256")
    plugin = chooser.plugin_for("norm", name, "model.norm", model.get("norm_sha256"))
    return model | {"norm_sha256": plugin.sha256} if plugin else model


def _with_block(model: Json, chooser: _Chooser) -> Json:
    """A plug-in's block becomes a row of the config's own, which holds its layout and its digest."""
    name = model.get("placement", "pre")
    rows = model.get("custom_placements", {})
    if not (isinstance(name, str) and isinstance(rows, dict) and all(isinstance(row, dict) for row in rows.values())):
        return model
    own_rows = {key: row for key, row in rows.items() if not row.get("block_sha256")}
    if name in own_rows and any(("block", name) in plugin.parts for plugin in chooser.listed):
        raise InputError(f"{name} is a plug-in's block, and also a row of model.custom_placements. Rename one.")
    is_registered = name in TABLES["block"] or any(kind == "block" for each in chooser.listed for kind, _ in each.parts)
    if name in own_rows or (name not in rows and (name in BUILT_IN["block"] or not is_registered)):
        return model | {"custom_placements": own_rows} if rows else model
    row = rows.get(name, {})
    if plugin := chooser.plugin_for("block", name, "model.placement", row.get("block_sha256")):
        row = dataclasses.asdict(plugin.parts["block", name].layout) | {"block_sha256": plugin.sha256}
    return model | {"custom_placements": own_rows | {name: row}}


def _with_optimizer(optim: Json, chooser: _Chooser) -> Json:
    """What the config leaves open gets the class's own default, so that the config says what the run did."""
    name = optim.get("name", "adamw")
    if not isinstance(name, str) or name in BUILT_IN["optimizer"]:
        return _without(optim, "plugin_sha256")
    plugin = chooser.plugin_for("optimizer", name, "optim.name", optim.get("plugin_sha256"))
    if plugin is None:
        return optim
    defaults = settings_taken_by(plugin.parts["optimizer", name])
    open_settings = {key: value for key, value in defaults.items() if value is not None and optim.get(key) is None}
    return optim | open_settings | {"plugin_sha256": plugin.sha256}


def _without(section: Json, key: str) -> Json:
    return {name: value for name, value in section.items() if name != key}


def _refuse_clashes(listed: list[Plugin]) -> None:
    for index, plugin in enumerate(listed):
        if not plugin.parts:
            log.warning(f"The plug-in {plugin.file_name} itself registers nothing.")
        for earlier in listed[:index]:
            if earlier.file_name == plugin.file_name:
                raise InputError(f"Two plug-ins are called {plugin.file_name}, and a run keeps both. Rename one.")
            for kind, name in earlier.parts.keys() & plugin.parts.keys():
                raise InputError(f"{earlier.file_name} and {plugin.file_name} both have a {kind} {name}. Rename one.")
