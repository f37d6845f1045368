"""Which run an output folder belongs to, and taking up its checkpoints."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jti
from jti.apps.structure.assumptions import Assumptions
from jti.apps.structure.genotypes import Genotypes
from jti.support import storage
from jti.support.extras import require
from jti.support.storage import locked, remove_leftovers, replacing

_OURS = (
    r"run\.json|evidence\.(csv|png)|ancestry\.png|"
    r"K\d+\.(csv|Q|indfile|popfile|start\.npz|(part\d+\.)?checkpoint(\.old\d+)?\.npz)"
)
_OTHER_START = re.compile(r"made with a different (data|model)")


@dataclass(frozen=True)
class Folder:
    path: Path
    overwrite: bool

    def kept[Saved](self, k: int, make: Callable[[], Saved], records: Mapping[str, type]) -> Saved:
        """What K's run starts from, which is made once. `overwrite` replaces a damaged one."""
        path = self.path / f"K{k}.start.npz"
        if path.exists():
            with suppress(*[ValueError] * self.overwrite):
                return storage.read(path, "start", records)
        made = make()
        storage.write(path, {"start": made}, records)
        return made

    def resume(self, k: int, part: int, run: Callable[..., jti.Result]) -> jti.Result:
        """`run(checkpoint=...)`. A checkpoint from another start is set aside, and K is redone."""
        name = f"K{k}.part{part + 1}" if part else f"K{k}"
        checkpoint = self.path / f"{name}.checkpoint.npz"
        try:
            return run(checkpoint=checkpoint)
        except ValueError as error:
            # The data and the model are the folder's own, so only the fitted start can differ.
            refused = checkpoint.exists() and str(checkpoint) in str(error)
            if not (refused and (self.overwrite or _OTHER_START.search(str(error)))):
                raise
        names = (checkpoint.with_suffix(f".old{count}.npz") for count in itertools.count(1))
        aside = checkpoint.rename(next(name for name in names if not name.exists()))
        result = run(checkpoint=checkpoint)
        note = f"Its checkpoint could not be continued, so K was redone. It is now {aside.name}."
        return replace(result, notes=(*result.notes, note))


@contextmanager
def claimed(
    path: Path,
    genotypes: Genotypes,
    assumptions: Assumptions,
    ks: list[int],
    seed: int,
    overwrite: bool,
) -> Iterator[Folder]:
    """Keeps other runs out of `path`. An earlier run there must be this one, over no other K."""
    require("matplotlib", "structure")
    path.mkdir(parents=True, exist_ok=True)
    content = (
        genotypes.counts.tobytes() + repr((genotypes.alleles.shape, genotypes.labels)).encode()
    )
    identity = {
        "data": hashlib.sha256(content).hexdigest(),
        "model": asdict(assumptions),
        "seed": seed,
    }
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path))
        except BlockingIOError:
            raise FileExistsError(
                f"Another run is using {path}. Wait for it to end, or choose another folder."
            ) from None
        _make_room(path, identity, ks, overwrite)
        remove_leftovers(path, _OURS)
        with replacing(path / "run.json") as temporary:
            temporary.write_text(json.dumps({**identity, "k": ks}), "utf-8")
        yield Folder(path, overwrite)


def _make_room(folder: Path, identity: dict[str, Any], ks: list[int], overwrite: bool) -> None:
    existing = {path for path in folder.iterdir() if re.fullmatch(_OURS, path.name)}
    record = folder / "run.json"
    try:
        earlier = json.loads(record.read_text("utf-8"))
        changed = [name for name, value in identity.items() if earlier[name] != value]
        changed += ["range of K"] * (not set(earlier["k"]) <= set(ks))
    except (OSError, ValueError, KeyError, TypeError):
        changed = ["origin"]
    if not (existing and changed):
        return
    if not overwrite:
        raise FileExistsError(
            f"{folder} holds results with a different {' and '.join(changed)}. Choose another "
            "folder, or pass --overwrite."
        )
    wanted = [k for k in ks if changed == ["range of K"]]
    reusable = {
        path for k in wanted for path in folder.glob(f"K{k}.*npz") if ".old" not in path.name
    }
    # The record stays until it is replaced, so that a kill here leaves no file unaccounted for.
    for path in existing - reusable - {record}:
        path.unlink()
