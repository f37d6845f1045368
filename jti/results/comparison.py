"""Several models of the same data, side by side."""

from __future__ import annotations

import html
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from jti.results.result import RESULT_RECORDS, Result, with_error
from jti.support import storage
from jti.support.extras import require
from jti.support.tables import html_table, text_table


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Evidences, Bayes factors and model probabilities.

    Attributes:
        names: Every model entered, in order.
        results: The result of each model that has one, reliable or not.
        failures: The exception of each model that failed or is not reliable.
        prior_odds: Each model's relative prior probability.
    """

    names: tuple[Any, ...]
    results: dict[Any, Result]
    failures: dict[Any, Exception]
    prior_odds: dict[Any, float]

    def log_bayes_factor(self, name: Any, against: Any) -> tuple[float, float]:
        """log(Z of `name` / Z of `against`), and its standard error."""
        self._require(name, against)
        first, second = self.results[name], self.results[against]
        error = math.hypot(first.std_error, second.std_error) if name != against else 0.0
        return first.log_evidence - second.log_evidence, error

    @property
    def probabilities(self) -> dict[Any, float]:
        """Posterior model probabilities. Raises if any model failed, since it might be the best."""
        return dict(zip(self.names, softmax(self._log_odds()).tolist()))

    @property
    def intervals(self) -> dict[Any, tuple[float, float]]:
        """95% intervals on the probabilities, from the evidences' standard errors."""
        log_odds, errors = self._log_odds(), [self.results[name].std_error for name in self.names]
        draws = np.random.default_rng(0).normal(log_odds, errors, (20_000, len(errors)))
        bounds = np.quantile(softmax(draws, axis=1), [0.025, 0.975], axis=0)
        return dict(zip(self.names, map(tuple, bounds.T.tolist())))

    @property
    def best(self) -> Any:
        """The most probable model's name. Raises if any model failed."""
        return self.names[int(np.argmax(self._log_odds()))]

    def rows(self) -> dict[Any, dict[str, Any]]:
        """A record for each model. Bayes factors are against the highest reliable evidence."""
        sound = [name for name in self.names if name not in self.failures]
        top = max(sound, key=lambda name: self.results[name].log_evidence, default=None)
        probabilities, intervals = (
            ({}, {}) if self.failures else (self.probabilities, self.intervals)
        )
        rows, unknown = {}, (math.nan, math.nan)
        for name in self.names:
            result = self.results[name] if name in sound else None
            factor = self.log_bayes_factor(name, top) if result else unknown
            low, high = intervals.get(name, unknown)
            rows[name] = {
                "log_evidence": result.log_evidence if result else math.nan,
                "std_error": result.std_error if result else math.nan,
                "log_bayes_factor": factor[0],
                "log_bayes_factor_error": factor[1],
                "probability": probabilities.get(name, math.nan),
                "probability_low": low,
                "probability_high": high,
                "reliable": result is not None,
                "failure": "" if result else str(self.failures[name]),
            }
        return rows

    def to_dataframe(self) -> Any:
        """`rows` as a pandas DataFrame, indexed by model."""
        return require("pandas", "pandas").DataFrame.from_dict(self.rows(), orient="index")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for `jti.load`. Other libraries' exceptions come back as RuntimeError."""
        failures = {
            name: (type(error).__name__, str(error)) for name, error in self.failures.items()
        }
        fields = {**vars(self), "failures": failures}
        storage.write(path, {"comparison": fields}, RESULT_RECORDS)

    def _require(self, *names: Any) -> None:
        for name in names:
            if name in self.failures:
                raise ValueError(
                    f"The model {name!r} failed, so it cannot be compared."
                ) from self.failures[name]

    def _log_odds(self) -> np.ndarray:
        self._require(*self.names)
        return np.array(
            [
                self.results[name].log_evidence + math.log(self.prior_odds[name])
                for name in self.names
            ]
        )

    def _table(self) -> tuple[list[list[str]], list[str]]:
        table = [["model", "log evidence", "log Bayes factor", "probability (95% interval)"]]
        for name, row in self.rows().items():
            cells = ["failed", "", ""]
            if row["reliable"]:
                factor = row["log_bayes_factor"], row["log_bayes_factor_error"]
                chance = "{probability:.3g} ({probability_low:.3g} to {probability_high:.3g})"
                cells = [
                    with_error(row["log_evidence"], row["std_error"]),
                    with_error(*factor) if any(factor) else "0",
                    "" if self.failures else chance.format(**row),
                ]
            table.append([str(name), *cells])
        notes = [f"{name} failed: {error}" for name, error in self.failures.items()]
        return table, notes + ["Probabilities need every model's evidence."] * bool(notes)

    def __repr__(self) -> str:
        table, notes = self._table()
        return "\n".join([text_table(table), *notes])

    def _repr_html_(self) -> str:
        table, notes = self._table()
        return html_table(table) + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
