"""The files of a Hugging Face dataset. `datasets` finds them; normlab's readers keep their text whole."""

import hashlib
import json
import logging
import re
from pathlib import Path

from normlab.common.errors import InputError, suggest
from normlab.common.storage import cache_folder, read_json, write_json
from normlab.configs.schema import DataConfig
from normlab.data.files import HUB_PREFIX, SourceFile
from normlab.data.named_splits import SIDE_OF_WORD

log = logging.getLogger(__name__)

LISTING_VERSION = 1


def saved_dataset_files(folder: Path, config: DataConfig, with_validation: bool = False) -> list[SourceFile] | None:
    """Of a folder that `save_to_disk` wrote; None for any other."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            chosen = [_chosen_split(str(folder), splits, config)]
            if with_validation and not config.split and len(splits) > 1:
                chosen += [split for split in splits if SIDE_OF_WORD.get(split) == "val"]
            return [file for split in chosen for file in _saved_files(folder / split)]
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return _saved_files(folder)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder} is a damaged dataset ({error!r:.100}). Save it again.") from None
    return None


def _saved_files(folder: Path) -> list[SourceFile]:
    entries = json.loads((folder / "state.json").read_bytes())["_data_files"]
    return [SourceFile.local(folder / entry["filename"]) for entry in entries]


def hub_files(source: str, config: DataConfig) -> list[SourceFile]:
    """The listing is kept, so that a node without a network still finds its prepared tokens."""
    address = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@(.+))?", source.rstrip("/"))
    if not address:
        raise InputError(f"{source} is no dataset's address. Write hf://datasets/ORG/NAME, and use data.subset.")
    name = address[1]
    revision = address[2] or config.revision
    key = hashlib.sha256(repr((name, revision, config.subset, config.split)).encode()).hexdigest()[:20]
    listing = cache_folder() / f"hub-{key}.json"
    if not (listing.is_file() and re.fullmatch("[0-9a-f]{40}", revision or "")):
        try:
            files = dataset_files(name, config, revision)
        except InputError:
            if not listing.is_file():
                raise
            log.warning(f"{source} cannot be listed now. Using its files as they were when it last could.")
        else:
            listing.parent.mkdir(parents=True, exist_ok=True)
            write_json(listing, {"files": [(file.location, file.size) for file in files]}, LISTING_VERSION)
    return [SourceFile(*entry) for entry in read_json(listing, LISTING_VERSION)["files"]]


def dataset_files(name: str, config: DataConfig, revision: str | None = None) -> list[SourceFile]:
    """Of a Hub dataset, or of a folder that is laid out like one."""
    import datasets
    from huggingface_hub import HfFileSystem

    datasets.config.USE_PARQUET_EXPORT = False  # it asks a second host for what is not needed here
    try:
        splits = datasets.load_dataset_builder(name, config.subset, revision=revision).config.data_files
    except Exception as error:  # it raises a dozen unrelated kinds, those of its HTTP library among them
        raise InputError(
            f"The dataset {name} cannot be listed: {' '.join(str(error).split())[:400]} "
            "Check its name, --subset and --revision, the network, and for a gated one HF_TOKEN."
        ) from None
    return [
        SourceFile(location, HfFileSystem().size(location))
        if location.startswith(HUB_PREFIX)
        else SourceFile.local(Path(location))
        for location in splits[_chosen_split(name, list(map(str, splits)), config)]
    ]


def _chosen_split(name: str, splits: list[str], config: DataConfig) -> str:
    split = config.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(f"{name} has no split {split!r}; name one with --split (data.split). {suggest(split, splits)}")
    return split
