"""What is known of a text file's layout."""

from __future__ import annotations

from dataclasses import dataclass

USUAL_MISSING = "-9"


@dataclass(frozen=True)
class Layout:
    """What is known of a text file. Whatever is None is inferred.

    Attributes:
        rows: "copy" for a row per gene copy, "individual" for a row per individual.
        ploidy: Gene copies per individual and locus.
        extra_columns: Columns between the label and the first locus.
        header_rows: Rows before the first individual.
        missing: The code for a missing copy, usually -9, or several, as in "0,-1".
        labels: Whether the first column holds labels.
    """

    rows: str | None = None
    ploidy: int | None = None
    extra_columns: int | None = None
    header_rows: int | None = None
    missing: str | int | None = None
    labels: bool = True

    def __post_init__(self) -> None:
        if self.rows not in (None, "copy", "individual"):
            raise ValueError(f"rows must be 'copy' or 'individual', not {self.rows!r}.")
        for name, least in (("ploidy", 1), ("extra_columns", 0), ("header_rows", 0)):
            if (value := getattr(self, name)) is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}.")

    @property
    def missing_codes(self) -> tuple[str, ...]:
        return tuple(str(USUAL_MISSING if self.missing is None else self.missing).split(","))


def ambiguous(question: str, flag: str) -> ValueError:
    return ValueError(f"The layout is ambiguous: {question}. Settle it with {flag}.")
