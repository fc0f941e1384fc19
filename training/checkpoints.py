"""Writing a run's state as whole named tensors, and putting it back at any world size and stage."""

import dataclasses
import errno
import itertools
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

from normlab.configs.errors import InputError, Interruption
from normlab.configs.storage import Json, file_sha256, read_json, sync, write_json
from normlab.training.engine import Engine
from normlab.training.fingerprint import stored_fingerprint
from normlab.training.group import Group
from normlab.training.guard import Guard
from normlab.training.optimizers import moments_of
from normlab.training.run_folder import RunFolder
from normlab.training.shards import Shard, assemble, check_shards
from normlab.training.stored_tensors import FORMAT_VERSION, Checkpoint, find_damage, write_index

log = logging.getLogger(__name__)

FILE_ELEMENTS = 1 << 27  # 512 MiB: what a rank holds at once while saving
DRAFT_PREFIX = ".unfinished"
_OWN_FILE = re.compile(r"checkpoint\.json|(model|optimizer)-\d{5}\.safetensors")


def save_checkpoint(engine: Engine, guard: Guard, folder: RunFolder, step: int, troubles: list[int]) -> None:
    """Called on every rank. The folder gets its name last, so a kill at any moment leaves only whole checkpoints."""
    group, final = engine.group, folder.checkpoint_path(step)
    # A new name each time: NFS may resolve a used one to the checkpoint that it became.
    draft = final.with_name(f"{DRAFT_PREFIX}-{group.gather(secrets.randbits(62))[0]:x}")
    check_shards(engine.shards, engine.model, group)
    fingerprint = engine.fingerprint()
    files = list(_plan_files(engine))
    with _all_or_none(group, draft):
        if group.is_main:
            for left_by_a_kill in final.parent.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            draft.mkdir(parents=True)

    for first in range(0, len(files), group.world_size):
        # The ranks first fill one file each, and then all write at the same time.
        mine = None
        for owner, (file_name, contents) in enumerate(files[first : first + group.world_size]):
            tensors = {name: _whole(engine, shard, moment, owner) for name, (shard, moment) in contents.items()}
            if owner == group.rank:
                mine = file_name, tensors
        with _all_or_none(group, draft):
            if mine:
                _write(draft / mine[0], mine[1])

    with _all_or_none(group, draft):
        if group.is_main:
            entries = {name: {"sha256": _take_digest(draft / name), "tensors": list(held)} for name, held in files}
            index = {"step": step, "guard": dataclasses.asdict(guard), "files": entries}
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


def _plan_files(engine: Engine) -> Iterator[tuple[str, dict[str, tuple[Shard, str | None]]]]:
    """File names, and for each tensor in them its shard and moment. Every rank gets some to write."""
    limit = min(FILE_ELEMENTS, math.ceil(engine.params / engine.group.world_size))
    optim, shards = engine.config.optim, engine.shards
    kinds: dict[str, list[tuple[Shard, str | None]]] = {
        "model": [(shard, None) for shard in shards],
        "optimizer": [(shard, moment) for shard in shards for moment in moments_of(optim, shard.name, shard.shape)],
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


def _whole(engine: Engine, shard: Shard, moment: str | None, owner: int) -> Tensor | None:
    local = None
    if shard.size:
        local = engine.moment(shard, moment) if moment else shard.within(shard.master)
    return assemble(shard, local, owner, engine.group)


def _write(path: Path, tensors: Json) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, which the new folder has
    sync(path)
    write_json(path.with_suffix(".sha256"), {"sha256": file_sha256(path)}, FORMAT_VERSION)


def _take_digest(path: Path) -> str:
    digest = read_json(path.with_suffix(".sha256"), FORMAT_VERSION)["sha256"]
    path.with_suffix(".sha256").unlink()
    return digest


def newest_whole_checkpoint(folder: RunFolder, group: Group) -> Checkpoint | None:
    """Damaged ones that are newer are set aside, since the run will write their steps again."""
    steps = folder.checkpoint_steps()
    whole = next((step for step in reversed(steps) if is_whole(folder.checkpoint_path(step), group)), None)
    if steps and whole is None:
        raise InputError(
            f"Every checkpoint in {folder.checkpoint_path(0).parent} is damaged. "
            "Restore one, or delete them to start from step 1."
        )
    for path in (folder.checkpoint_path(step) for step in steps if whole and step > whole):
        if group.is_main:
            names = (path.with_suffix(f".damaged{number or ''}") for number in itertools.count())
            aside = path.rename(next(name for name in names if not name.exists()))
            log.warning(f"{path} is damaged, and is kept as {aside.name}. Falling back to step {whole}.")
    return Checkpoint(folder.checkpoint_path(whole)) if whole else None


def is_whole(path: Path, group: Group) -> bool:
    """Each rank reads its share of the files."""
    return all(group.gather(find_damage(path, share=slice(group.rank, None, group.world_size)) is None))


def restore_optimizer(engine: Engine, checkpoint: Checkpoint) -> Guard:
    """The weights come in when the engine is built; this checks them, and adds the rest."""
    known = {shard.name for shard in engine.shards}
    if surplus := sorted(set(checkpoint.weight_names) - known):
        raise InputError(f"{checkpoint.path} has {surplus[0]}, which the model lacks. Use the config that made it.")
    if fingerprint := stored_fingerprint(checkpoint.index):
        engine.check(fingerprint, checkpoint.path)
    guard = Guard(**checkpoint.index["guard"])
    for shard in engine.shards:
        for moment in moments_of(engine.config.optim, shard.name, shard.shape) if shard.size else ():
            whole = checkpoint.tensor(f"{shard.name}.{moment}").view(-1)
            engine.moment(shard, moment).copy_(whole[shard.start : shard.start + shard.size])
    engine.set_updates(guard.updates)
    return guard
