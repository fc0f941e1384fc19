"""Lists a source tree's public modules, names and parameters.

`python -m tests.released_api TREE > tests/fixtures/api/COMMIT.json` records a release for test_released_api.py.
"""

import ast
import json
import sys
from pathlib import Path


def parameters(function):
    """Positional ones in order, without `self`; a default is marked by `=`, and a keyword-only one by `*`."""
    arguments = function.args
    names = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    required = len(names) - len(arguments.defaults)
    listed = [name if index < required else f"{name}=" for index, name in enumerate(names)]
    listed += [f"*{each.arg}=" for each in arguments.kwonlyargs]
    return listed[1:] if names[:1] in (["self"], ["cls"]) else listed


def members(node):
    """A class's constructor and public methods, each with its parameters; a property has None."""
    found = {}
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    if "dataclass" in decorators or "NamedTuple" in map(ast.unparse, node.bases):
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign) and each.target.id[0] != "_"]
        found["__init__"] = [each.target.id if each.value is None else f"{each.target.id}=" for each in fields]
    for each in node.body:
        if isinstance(each, ast.FunctionDef) and (each.name[0] != "_" or each.name == "__init__"):
            is_property = any("property" in ast.unparse(decorator) for decorator in each.decorator_list)
            found[each.name] = None if is_property else parameters(each)
    return found


def names_in(path):
    found = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = parameters(node)
        elif isinstance(node, ast.ClassDef):
            found[node.name] = members(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {each.id: None for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)}
    return {name: value for name, value in found.items() if name[0] != "_" and name != "log"}


def public_api(tree):
    package = tree / "normlab"
    paths = [path for entry in sorted(package.iterdir()) for path in sorted(entry.rglob("*.py")) or [entry]]
    modules = {".".join(path.relative_to(tree).with_suffix("").parts): path for path in paths if path.suffix == ".py"}
    return {name.removesuffix(".__init__"): names_in(path) for name, path in modules.items()}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(names)}" for name, names in public_api(Path(sys.argv[1])).items()]
    print("{\n" + ",\n".join(lines) + "\n}")
