"""Reading named tensors from a checkpoint. Needs neither DeepSpeed nor a GPU."""

import logging
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from normlab.configs.errors import InputError
from normlab.configs.storage import file_sha256, read_json
from normlab.training.run_folder import RunFolder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
INDEX_FILE = "checkpoint.json"


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = read_json(path / INDEX_FILE, FORMAT_VERSION)
        self.step: int = self.index["step"]
        self._file_of = {name: file for file, entry in self.index["files"].items() for name in entry["tensors"]}

    def tensor(self, name: str) -> Tensor:
        with safe_open(self.path / self._file_of[name], "pt") as file:
            return file.get_tensor(name)

    def weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.tensor(name) if name in self._file_of else None
        if tensor is None or tensor.shape != shape:
            raise InputError(f"{self.path} has no {name} of shape {shape}. Use the model config that it was made with.")
        return tensor

    def damaged_files(self, prefix: str = "", share: slice = slice(None)) -> list[str]:
        """Those of the files, or of a rank's share of them, that are missing or fail their checksum."""
        files = [(name, entry["sha256"]) for name, entry in self.index["files"].items() if name.startswith(prefix)]
        return [
            name
            for name, digest in files[share]
            if not (self.path / name).is_file() or file_sha256(self.path / name) != digest
        ]


def find_weights(path: Path) -> tuple[RunFolder, Checkpoint]:
    """A checkpoint folder and its run, or a run and its newest checkpoint."""
    if (path / INDEX_FILE).is_file():
        folder, checkpoint = RunFolder.existing(path.resolve().parents[1]), Checkpoint(path)
    else:
        folder = RunFolder.existing(path)
        steps = folder.checkpoint_steps()
        if not steps:
            raise InputError(f"{path} has no checkpoint. Train it further, or with a smaller checkpoint.every.")
        checkpoint = Checkpoint(folder.checkpoint_path(steps[-1]))
    if damaged := checkpoint.damaged_files("model"):
        raise InputError(f"{checkpoint.path / damaged[0]} is damaged. Restore it, or name an older checkpoint.")
    return folder, checkpoint
