"""Writing a run's state as whole named tensors, which load at any world size and stage."""

import dataclasses
import errno
import logging
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from normlab.common.errors import Interruption
from normlab.common.storage import Json, file_sha256, read_json, sync, write_json
from normlab.runs.folder import RunFolder
from normlab.runs.stored_tensors import FORMAT_VERSION, OTHER_STATE_FILE, write_index
from normlab.training.evaluation import take_fingerprint
from normlab.training.group import Group
from normlab.training.state import TrainState
from normlab.training.zero.shards import Shard, assemble

log = logging.getLogger(__name__)

FILE_ELEMENTS = 1 << 27  # 512 MiB: what a rank holds at once while saving
DRAFT_PREFIX = ".unfinished"
_OWN_FILE = re.compile(r"checkpoint\.json|(model|optimizer)-(\d{5}|other)\.safetensors")


def save_state(state: TrainState, folder: RunFolder, step: int, troubles: list[int]) -> None:
    """Called on every rank. The folder gets its name last, so a kill at any moment leaves only whole checkpoints."""
    engine = state.engine
    group = engine.group
    final = folder.checkpoint_path(step)
    # A new name each time: NFS may resolve a used one to the checkpoint that it became.
    draft = final.with_name(f"{DRAFT_PREFIX}-{group.gather(secrets.randbits(62))[0]:x}")
    engine.check_shards()
    fingerprint = take_fingerprint(engine)
    files = list(_plan_files(state))
    other_state = state.optimizer.other_state()
    with _all_or_none(group, draft):
        if group.is_main:
            for left_by_a_kill in final.parent.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            draft.mkdir(parents=True)

    for first in range(0, len(files), group.world_size):
        # The ranks first fill one file each, and then all write at the same time.
        mine = None
        for owner, (file_name, contents) in enumerate(files[first : first + group.world_size]):
            tensors = {name: _whole(state, shard, moment, owner) for name, (shard, moment) in contents.items()}
            if owner == group.rank:
                mine = file_name, tensors
        with _all_or_none(group, draft):
            if mine:
                _write(draft / mine[0], mine[1])

    with _all_or_none(group, draft):
        if group.is_main:
            names = {file_name: list(contents) for file_name, contents in files}
            if other_state:
                _write(draft / OTHER_STATE_FILE, other_state)
                names[OTHER_STATE_FILE] = list(other_state)
            entries = {file: {"sha256": _take_digest(draft / file), "tensors": held} for file, held in names.items()}
            index = {"step": step, "guard": state.counters(), "files": entries}
            write_index(draft, index | {"fingerprint": fingerprint and dataclasses.asdict(fingerprint)})
            sync(draft)
            draft.rename(final)
            sync(final.parent)
            for old in _obsolete(folder.checkpoint_steps(), engine.config.checkpoint.keep, troubles):
                _delete(folder.checkpoint_path(old), draft.with_name(f"{draft.name}-{old}"))


def _delete(checkpoint: Path, meanwhile: Path) -> None:
    """Under another name, so that a kill leaves no part of a checkpoint."""
    if foreign := [path.name for path in checkpoint.iterdir() if not _OWN_FILE.fullmatch(path.name)]:
        log.warning(f"{checkpoint} is kept past checkpoint.keep, since normlab did not write its {foreign[0]}.")
    elif not checkpoint.is_symlink():
        shutil.rmtree(checkpoint.rename(meanwhile))


@contextmanager
def _all_or_none(group: Group, draft: Path) -> Iterator[None]:
    """A barrier. If a write failed on any rank, all give up the checkpoint together."""
    failure = 0
    try:
        yield
    except OSError as error:
        failure = error.errno or errno.EIO
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        failure = int(number[1]) if number else errno.EIO
    if failure := max(group.gather(failure)):
        if group.is_main:
            shutil.rmtree(draft, ignore_errors=True)
        group.barrier()
        raise Interruption(
            f"Saving to {draft.parent} failed: {os.strerror(failure)}. The earlier checkpoints are whole. "
            "Free some space, and run the same command."
        )


def _obsolete(steps: list[int], keep: int, troubles: list[int]) -> list[int]:
    """All but the newest, and the last healthy ones before the run's first and latest trouble."""
    healthy = {max((s for s in steps if s < trouble), default=0) for trouble in troubles[:1] + troubles[-1:]}
    return [step for step in steps[:-keep] if step not in healthy]


def _plan_files(state: TrainState) -> Iterator[tuple[str, dict[str, tuple[Shard, str | None]]]]:
    """File names, and for each tensor in them its shard and moment. Every rank gets some to write."""
    limit = min(FILE_ELEMENTS, math.ceil(state.engine.params / state.engine.group.world_size))
    shards = state.engine.shards
    kinds: dict[str, list[tuple[Shard, str | None]]] = {
        "model": [(shard, None) for shard in shards],
        "optimizer": [(shard, moment) for shard in shards for moment in state.optimizer.moment_names(shard)],
    }
    for kind, tensors in kinds.items():
        files: list[dict[str, tuple[Shard, str | None]]] = []
        held = limit
        for shard, moment in tensors:
            if held >= limit:
                files.append({})
                held = 0
            files[-1][f"{shard.name}.{moment}" if moment else shard.name] = shard, moment
            held += math.prod(shard.shape)
        yield from ((f"{kind}-{number:05d}.safetensors", contents) for number, contents in enumerate(files))


def _whole(state: TrainState, shard: Shard, moment: str | None, owner: int) -> Tensor | None:
    local = None
    if shard.size:
        local = state.optimizer.moment(shard, moment) if moment else shard.within(shard.master)
    return assemble(shard, local, owner, state.engine.group)


def _write(path: Path, tensors: Json) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, which the new folder has
    sync(path)
    write_json(path.with_suffix(".sha256"), {"sha256": file_sha256(path)}, FORMAT_VERSION)


def _take_digest(path: Path) -> str:
    digest = read_json(path.with_suffix(".sha256"), FORMAT_VERSION)["sha256"]
    path.with_suffix(".sha256").unlink()
    return digest
