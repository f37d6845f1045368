"""Settings from STRUCTURE's `mainparams` and `extraparams`, or a MavericK parameter file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from jti.apps.structure.assumptions import MAX_ALPHA
from jti.apps.structure.files.fields import read_lines
from jti.apps.structure.genotypes import Genotypes

_SWITCHES = {"1": True, "true": True, "t": True, "0": False, "false": False, "f": False}
# What jti does in place of each switch that it cannot honour.
_UNSUPPORTED = {
    "freqscorr": "allele frequencies are independent between populations",
    "locprior": "sampling locations are not used",
    "usepopinfo": "the file's populations are not used",
    "popalphas": "all populations share one alpha",
    "inferlambda": "lambda is fixed",
    "linkage": "loci are unlinked",
    "recessivealleles": "alleles are codominant, and the data have no row of recessive ones",
    "phaseinfo": "the data have no rows of phases",
}
_EXTRA_COLUMNS = ("popdata", "popflag", "locdata", "phenotype")
_LAYOUT = {
    *_EXTRA_COLUMNS,
    "onerowperind",
    "extracols",
    "markernames",
    "label",
    "numinds",
    "ploidy",
}


def _companions(path: Path) -> list[Path]:
    """The `extraparams` beside `path`, which STRUCTURE would read too."""
    names = [path.name.replace("mainparams", "extraparams"), "extraparams"]
    found = [path.with_name(name) for name in names if name != path.name]
    return [other for other in found if other.is_file()][:1]


def _definitions(path: Path) -> dict[str, str]:
    lines = (line.partition("//")[0].split() for line in read_lines(path))
    return {words[1].lower(): words[2] for words in lines if words[2:] and words[0] == "#define"}


def read_parameters(*paths: Path) -> dict[str, Any]:
    """The files' settings under the command line's names, without those for their own sampler."""
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
    if structure := any(map(_definitions, paths)):
        paths = (*paths, *_companions(paths[0])) if len(paths) == 1 else paths
        values = {name: value for path in paths for name, value in _definitions(path).items()}
    else:
        lines = [line.split() for path in paths for line in read_lines(path)]
        values = {words[0].lower(): words[1] for words in lines if words[1:]}
    try:
        settings = (_from_structure if structure else _from_maverick)(values)
    except ValueError as error:
        raise ValueError(f"In {' and '.join(map(str, paths))}: {error}") from error
    return {name: value for name, value in settings.items() if value is not None}


def check_sizes(settings: dict[str, Any], genotypes: Genotypes) -> None:
    """A parameter file's counts show whether the data were read as it means them."""
    for name, kind, found in zip(
        ("numinds", "numloci"), ("individuals", "loci"), genotypes.alleles.shape
    ):
        if settings.get(name, found) != found:
            raise ValueError(
                f"{name.upper()} is {settings[name]}, but the data hold {found} {kind} as the "
                "parameters lay them out. Correct the count or the layout."
            )


def _on(values: dict[str, str], name: str, default: str = "0") -> bool:
    if (text := values.get(name, default)).lower() not in _SWITCHES:
        raise ValueError(f"{name.upper()} must be 0 or 1, not {text!r}.")
    return _SWITCHES[text.lower()]


def _number(values: dict[str, str], name: str, kind: type = int, default: Any = None) -> Any:
    try:
        return kind(values[name]) if name in values else default
    except ValueError:
        raise ValueError(f"{name.upper()} cannot be {values[name]!r}.") from None


def _refuse_unsupported(values: dict[str, str]) -> None:
    changes = [
        f"set {name.upper()} to 0 ({instead})"
        for name, instead in _UNSUPPORTED.items()
        if _on(values, name)
    ]
    if _on(values, "inferalpha") and not _on(values, "noadmix"):
        if not _on(values, "unifprioralpha", "1"):
            changes.append("set UNIFPRIORALPHA to 1")
        if _number(values, "alphamax", float, MAX_ALPHA) != MAX_ALPHA:
            changes.append(f"set ALPHAMAX to {MAX_ALPHA:g}")
    if changes:
        raise ValueError(f"jti does not have this model. To use its own, {', and '.join(changes)}.")


def _from_structure(values: dict[str, str]) -> dict[str, Any]:
    _refuse_unsupported(values)
    alpha = "free" if _on(values, "inferalpha") else values.get("alpha")
    model = "no-admixture" if _on(values, "noadmix") else "admixture"
    columns = sum(_on(values, name) for name in _EXTRA_COLUMNS)
    layout = {
        "rows": "individual" if _on(values, "onerowperind") else "copy",
        "ploidy": _number(values, "ploidy", default=2),
        "extra_columns": columns + _number(values, "extracols", default=0),
        "header_rows": _on(values, "markernames") + _on(values, "mapdistances"),
        "labels": _on(values, "label", "1"),
    }
    return {
        **(layout if values.keys() & _LAYOUT else {}),
        "missing": values.get("missing"),
        "numinds": _number(values, "numinds"),
        "numloci": _number(values, "numloci"),
        "k": f"1-{_number(values, 'maxpops')}" if "maxpops" in values else None,
        "model": model if "noadmix" in values or alpha else None,
        "alpha": alpha,
        "concentration": _number(values, "lambda", float),
    }


def _from_maverick(values: dict[str, str]) -> dict[str, Any]:
    if not values.keys() & {"data", "kmax", "ploidy", "popcol_on", "headerrow_on", "admix_on"}:
        raise ValueError("it is neither a mainparams nor a MavericK parameter file.")
    if (form := values.get("dataformat", "1")) not in ("1", "2"):
        raise ValueError(f"dataFormat must be 1 or 2, not {form!r}.")
    admixture = _on(values, "admix_on")
    alpha = values.get("alpha", "1") if _on(values, "fixalpha_on", "1") else "free"
    return {
        "rows": "copy" if form == "1" else "individual",
        "ploidy": _number(values, "ploidy", default=2),
        "extra_columns": _on(values, "popcol_on") + _on(values, "ploidycol_on"),
        "header_rows": int(_on(values, "headerrow_on")),
        "missing": values.get("missingdata"),
        "k": f"{_number(values, 'kmin', default=1)}-{_number(values, 'kmax', default=2)}",
        "model": "admixture" if admixture else "no-admixture",
        "alpha": alpha if admixture else None,
    }
