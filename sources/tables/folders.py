"""Chooses the files that a folder of tables stands for."""

from __future__ import annotations

import json
import re

from ..storage.base import Listing, Storage

SUFFIXES_IN_WORDS = ".parquet, .arrow or .jsonl"

# A folder stands for its files of the first kind that it has, as JSON beside Parquet only describes the data.
_KINDS = (r"\.(parquet|parq|pq)", r"\.(arrows?|feather|ipc)", r"\.(jsonl|ndjson)(\.gz|\.zstd?)?")
_JSON = r"\.json(\.gz|\.zstd?)?"  # Such a file may hold no rows, so it is the last resort.
# Spark's own files begin with `_`. `datasets` writes cached results and descriptions beside its tables.
_NO_TABLE = r"[._]|cache-\w{16}|dataset_infos?\.json"
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|eval|dev)(?:ing|id|idation|uation)?(?![a-z])")


def table_files(storage: Storage, folder: str, listing: Listing) -> list[str]:
    """The tables in a folder. It refuses a folder of several splits, which would train on the test set."""
    folders, files = listing
    if "dataset_dict.json" in files:
        splits = _listed(storage, storage.join(folder, "dataset_dict.json"), "splits")
        if len(splits) != 1:
            example = storage.join(folder, splits[0] if splits else "train")
            raise ValueError(f"{folder} holds the splits {splits}: name the folder of one, such as {example}")
        return _files_in(storage, storage.join(folder, splits[0]))
    if "state.json" in files and "dataset_info.json" in files:
        return _saved_shards(storage, folder, files)
    for kind in _KINDS:
        if tables := _of_kind(storage, folder, files, kind):
            return tables
    in_data = _files_in(storage, storage.join(folder, "data")) if "data" in folders else []  # As on the Hub.
    return in_data or _of_kind(storage, folder, files, _JSON)


def _of_kind(storage: Storage, folder: str, files: list[str], kind: str) -> list[str]:
    names = sorted(filter(re.compile(rf"(?!{_NO_TABLE}).*{kind}", re.IGNORECASE).fullmatch, files))
    _require_one_split(folder, names)
    return [storage.join(folder, name) for name in names]


def _files_in(storage: Storage, folder: str) -> list[str]:
    return table_files(storage, folder, storage.list_folders([storage.join(folder, "")])[0])


def _saved_shards(storage: Storage, folder: str, files: list[str]) -> list[str]:
    """The shards that `save_to_disk` has listed. The folder may also hold those of an earlier save."""
    shards = _listed(storage, storage.join(folder, "state.json"), "_data_files")
    if missing := sorted(set(shards) - set(files)):
        raise FileNotFoundError(f"{folder} lacks {missing[0]}, which its state.json lists: copy it again")
    return [storage.join(folder, shard) for shard in shards]


def _listed(storage: Storage, name: str, key: str) -> list[str]:
    data = storage.read_files([name])[0]()
    try:
        return [each if isinstance(each, str) else each["filename"] for each in json.loads(data)[key]]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"{name} is not as `datasets` saves it ({error!r}): name the files instead"
        ) from None


def _require_one_split(folder: str, names: list[str]) -> None:
    found = {split[1]: name for name in names if (split := _SPLIT.search(name.lower()))}
    if len(found) > 1:
        first, second, *_ = found.values()
        raise ValueError(
            f"{folder} holds several splits, such as {first} and {second}: choose one by a pattern such as "
            f"{folder.rstrip('/')}/*train*, or all by {folder.rstrip('/')}/*.{first.rpartition('.')[2]}"
        )
