"""The file format of results and checkpoints: a NumPy .npz archive with a JSON manifest."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

FORMAT_VERSION = 2


def writable(path: str | os.PathLike[str]) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    return target


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a file or folder until the block or the process ends, or raises `BlockingIOError`.

    It holds nothing on Windows, or on a file system that has no locks.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                raise
        yield
    finally:
        os.close(descriptor)


def remove_leftovers(folder: Path, names: str) -> None:
    """Deletes what killed writers left of the files whose names match the pattern `names`."""
    for path in folder.glob(".*"):
        if re.fullmatch(rf"\.[0-9a-f]{{32}}\.(?:{names})", path.name):
            with suppress(OSError), locked(path):  # a living writer holds its file
                path.unlink()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once it has been written in full."""
    target = writable(path)
    temporary = target.with_name(f".{uuid.uuid4().hex}.{target.name}")
    remove_leftovers(target.parent, re.escape(target.name))
    try:
        temporary.touch()
        with locked(temporary):
            yield temporary
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _fields(record: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(record):
        return {
            part.name: getattr(record, part.name)
            for part in dataclasses.fields(record)
            if part.init
        }
    return record._asdict()


def write(
    path: str | os.PathLike[str], sections: dict[str, Any], records: Mapping[str, type]
) -> None:
    """Writes trees of containers, numbers, arrays and `records`, which go by their keys."""
    arrays: dict[str, Any] = {}
    known = {record: name for name, record in records.items()}

    def encode(node: Any) -> Any:
        if isinstance(node, np.generic):
            node = node.item()
        if isinstance(node, float) and not np.isfinite(node):
            return {"float": str(node)}
        if isinstance(node, str | int | float | None):
            return node
        if isinstance(node, np.ndarray):
            name = str(len(arrays))
            arrays[name] = node
            return {"array": name}
        if type(node) in known:
            fields = {name: encode(value) for name, value in _fields(node).items()}
            return {"record": known[type(node)], "fields": fields}
        if isinstance(node, Mapping):
            return {"dict": [[encode(key), encode(value)] for key, value in node.items()]}
        if type(node) in (list, tuple):
            return {type(node).__name__: list(map(encode, node))}
        # Rebuilding a user's own class would mean running its code, so it becomes a dict.
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        if children and not children[0][0]:
            raise TypeError(f"Cannot save a {type(node).__name__}.")
        return encode({jax.tree_util.keystr(key, simple=True): child for key, child in children})

    manifest = {"format": "jti", "version": FORMAT_VERSION}
    manifest.update({name: encode(section) for name, section in sections.items()})
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with replacing(path) as temporary, open(temporary, "wb") as file:
        np.savez(file, **arrays)


def read(
    path: str | os.PathLike[str], section: str, records: Mapping[str, Callable[..., Any]]
) -> Any:
    """One section of a file, or None if the file has no such section."""

    def decode(node: Any) -> Any:
        match node:
            case {"float": text}:
                return float(text)
            case {"array": name}:
                return archive[name]
            case {"record": name, "fields": fields}:
                return records[name](**{key: decode(value) for key, value in fields.items()})
            case {"dict": pairs}:
                return {decode(key): decode(value) for key, value in pairs}
            case {"list": items}:
                return list(map(decode, items))
            case {"tuple": items}:
                return tuple(map(decode, items))
        return node

    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                manifest = json.loads(archive["manifest"].tobytes())
                if manifest["format"] != "jti":
                    raise KeyError("format")
                if manifest["version"] <= FORMAT_VERSION:
                    return decode(manifest.get(section))
        except (
            zipfile.BadZipFile,
            KeyError,
            ValueError,
            TypeError,
            EOFError,
            OSError,
            RuntimeError,
        ) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a jti file ({error})."
            ) from error
    raise ValueError(
        f"{path} has format version {manifest['version']}, but this jti reads up to version "
        f"{FORMAT_VERSION}. Upgrade jti."
    )
