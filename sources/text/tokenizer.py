"""Loads a Hugging Face tokenizer with the `tokenizers` library alone, and turns texts into documents."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...system.faults import causes_of, status_of
from .layout import Int64s

_MAIN_FILE = "tokenizer.json"
# The main file does not say which token ends a text. These do, as the token itself or as its number.
_EOS_SETTINGS = (
    ("tokenizer_config.json", "eos_token"),
    ("special_tokens_map.json", "eos_token"),
    ("config.json", "eos_token_id"),
)

Find = Callable[[str], Path | None]  # Takes the name of one of a tokenizer's files.


class DocumentEncoder:
    """Encodes whole texts, whatever truncation, padding or dropout the tokenizer was saved with.

    `name` is a folder, a `tokenizer.json` or a name on the Hub. `eos` is the token that ends each document,
    True for the tokenizer's own if it names one, or False for none.
    """

    def __init__(self, name: str, eos: str | bool, special_tokens: bool) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise ImportError(f"{error}: install Feedline with its `text` extra") from error

        path, find = _locate(name)
        try:
            self._tokenizer = tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more exact.
            raise ValueError(
                f"{path} is not a tokenizer that the tokenizers library reads: {error}"
            ) from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        self._special_tokens = special_tokens

        token = _named_eos(find) if eos is True else None if eos is False else eos
        self.eos: str | None = tokenizer.id_to_token(token) if isinstance(token, int) else token
        self._eos_id: int | None = None if self.eos is None else tokenizer.token_to_id(self.eos)
        if token is not None and self._eos_id is None:
            raise ValueError(f"{name} has no token {token!r}: name another with --eos, or pass --no-eos")
        # A vocabulary may have gaps, and a template may add numbers from outside it.
        largest = max([0, *tokenizer.get_vocab().values(), *tokenizer.encode("").ids])
        self.dtype = np.dtype("<u2" if largest < 1 << 16 else "<i4")

    def encode(self, texts: Sequence[str | None]) -> tuple[NDArray[Any], Int64s]:
        """All the texts' tokens, and how many each has. None and the empty text have none."""
        given = [text for text in texts if text]
        encodings = iter(self._tokenizer.encode_batch_fast(given, add_special_tokens=self._special_tokens))
        documents = [next(encodings).ids if text else [] for text in texts]
        if self._eos_id is not None:
            for ids in documents:
                if ids and ids[-1] != self._eos_id:  # Some tokenizers add it themselves.
                    ids.append(self._eos_id)
        lengths = np.fromiter(map(len, documents), np.int64, len(documents))
        return np.fromiter(chain.from_iterable(documents), self.dtype, int(lengths.sum())), lengths


def _locate(name: str) -> tuple[Path, Find]:
    path = Path(name).expanduser()
    folder = path if path.is_dir() else path.parent

    def on_disk(file: str) -> Path | None:
        return folder / file if (folder / file).is_file() else None

    def on_hub(file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download  # `tokenizers` depends on it.

        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:
            # A file that could not be fetched must not pass for one that does not exist.
            is_refused = isinstance(error, errors.RepositoryNotFoundError)
            if not is_refused and 404 in map(status_of, causes_of(error)):
                return None
            if file != _MAIN_FILE:
                raise OSError(f"cannot get {file} of {name}, so pass --eos or --no-eos: {error}") from error
            raise OSError(f"{name} is no folder or file, and the Hub did not give it: {error}") from error

    if path.is_file():
        return path, on_disk
    if not path.is_dir() and (name.startswith((".", "/", "~")) or name.endswith(".json")):
        raise FileNotFoundError(f"the tokenizer {name} is neither a folder nor a file: check the path")
    find = on_disk if path.is_dir() else on_hub
    if (found := find(_MAIN_FILE)) is None:
        raise FileNotFoundError(
            f"found no {_MAIN_FILE} in {name}: check the name, or write one with transformers' "
            "AutoTokenizer.from_pretrained(...).save_pretrained(folder)"
        )
    return found, find


def _named_eos(find: Find) -> str | int | None:
    for file, key in _EOS_SETTINGS:
        if path := find(file):
            try:
                token = json.loads(path.read_bytes()).get(key)
            except (ValueError, AttributeError) as error:
                raise ValueError(f"{path} is not a JSON object: {error}") from None
            match token:
                case {"content": str(named)} | [int(named), *_] | str(named) | int(named):
                    return named
    return None
