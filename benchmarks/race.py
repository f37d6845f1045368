"""First-call seconds to 0.05 nats on real models, beside other tools.

python -m benchmarks.race            # run it again to resume
python -m benchmarks.race --quick    # three problems, three seeds
python -m benchmarks.race --report   # the table and the picture, from race.csv

Each tool has a fresh process for each problem. Its first run is timed cold, and the later ones
give its error and its warm time.
"""

import csv
import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import gallery
from benchmarks.applied import APPLIED
from benchmarks.common import SCRATCH, machine, parser_for, print_header, print_row
from benchmarks.peers import PEERS, USUAL_NUTS, ours
from benchmarks.planets import planets
from benchmarks.problems import MissingData
from benchmarks.rugged import period_search
from benchmarks.trials import measure

TARGET, MISS = 0.05, 0.5  # in nats
MOST_MISSES = 0.2  # of the runs; so few are left out, since a user might have noticed them
RIGHT = 0.2  # in nats, for the table of rugged problems
COLUMNS = ["problem", "tool", "budget", "log_evidence", "evaluations", "seconds", "truth", "error"]
UNTUNED = {
    build.__name__.replace("_", " "): partial(gallery.problem, build)
    for build in (
        gallery.batting,
        gallery.ordinal_regression,
        gallery.item_response,
        gallery.zero_inflated_counts,
        gallery.correlated_measurements,
    )
}
RUGGED = {
    "period search": partial(period_search, 1, 5.3),
    "one planet": partial(planets, 1, "broad"),
}
TOOLS = {"jti": (ours, [TARGET]), **PEERS}


def load(path):
    """By problem and then (tool, budget), an array with a row for each seed."""
    cells = defaultdict(lambda: defaultdict(list))
    if path.exists():
        with path.open(newline="") as file:
            for problem, tool, budget, *numbers in list(csv.reader(file))[1:]:
                cells[problem][tool, budget].append(list(map(float, numbers)))
    return {name: {key: np.array(rows) for key, rows in own.items()} for name, own in cells.items()}


def run_all(path, problems, tools, limits):
    done = load(path)
    with path.open("a", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        if file.tell() == 0:
            writer.writerow(COLUMNS)
        for name, build in problems.items():
            cells = [(tool, budget) for tool in tools for budget in TOOLS[tool][1]]
            cells = [cell for cell in cells if (cell[0], str(cell[1])) not in done.get(name, {})]
            try:
                problem = cells and build()
            except MissingData as reason:
                print(f"{name}: skipped, {reason}")
                continue
            for tool, budget in cells:
                rows, stop = measure(build, TOOLS[tool][0], budget, **limits)
                for row in rows + [[math.nan] * 3] * bool(stop):
                    numbers = np.round([*row, problem.truth, problem.truth_error], 4)
                    writer.writerow([name, tool, budget, *numbers])
                print(name, tool, budget, stop, flush=True)


def reference(cells):
    """The truth and its error. Where there is none, the long NUTS runs stand in for it."""
    truth, error = next(iter(cells.values()))[0, 3:]
    if math.isnan(truth):
        values = cells["NUTS + bridge", str(USUAL_NUTS)][:, 0]
        truth, error = values.mean(), values.std(ddof=1) / math.sqrt(len(values))
    return truth, error


def score(rows, truth, truth_error):
    """Seconds to the target, or infinity for a tool that has failed the problem."""
    errors, seconds = rows[:, 0] - truth, rows[:, 2]
    near = np.abs(errors) <= MISS
    if np.mean(~near) > MOST_MISSES or len(rows) < 2:
        return math.inf
    bias = max(abs(errors[near].mean()) - 2 * truth_error, 0)
    squared = errors[near].var() + bias**2
    return float(seconds[0] + np.median(seconds[1:]) * max(squared / TARGET**2 - 1, 0))


def scores(results):
    """By problem and tool, with the tool's best budget."""
    table = defaultdict(dict)
    for name, cells in results.items():
        for (tool, _), rows in cells.items():
            own = table[name].get(tool, math.inf)
            table[name][tool] = min(own, score(rows, *reference(cells)))
    return table


def report(results):
    table, ratios = scores(results), []
    tools = [tool for tool in TOOLS if any(tool in row for row in table.values())]
    print(machine(), end="\n\n")
    print_header("problem", *tools, "× jti is faster")
    for name, row in table.items():
        ratio = min((row[tool] for tool in row if tool != "jti"), default=math.inf) / row["jti"]
        ratios += [ratio] * (0 < ratio < math.inf and name not in RUGGED)
        cells = ["failed" if row.get(tool) == math.inf else row.get(tool, "–") for tool in tools]
        print_row(name, *cells, ratio if 0 < ratio < math.inf else "–")
    if ratios:
        print_row(
            "**geometric mean**, without the rugged", *[""] * len(tools), geometric_mean(ratios)
        )


def report_rugged(results):
    print()
    print_header("problem", "tool", "budget", f"within {RIGHT}", "first call, s", "later calls, s")
    for name in filter(results.__contains__, RUGGED):
        for (tool, budget), rows in results[name].items():
            right = f"{(np.abs(rows[:, 0] - rows[:, 3]) < RIGHT).sum()} of {len(rows)}"
            seconds = rows[np.isfinite(rows[:, 2]), 2]
            right = right if len(seconds) else "did not finish"
            times = [
                float(np.median(part)) if len(part) else "–" for part in np.split(seconds, [1])
            ]
            print_row(name, tool, budget, right, *times)


def plot(results, path):
    import matplotlib.pyplot as plt

    table = scores(results)
    figure, axis = plt.subplots(figsize=(7, 1.2 + 0.24 * len(table)), layout="constrained")
    edge = 2 * max(value for row in table.values() for value in row.values() if value < math.inf)
    for index, tool in enumerate(TOOLS):
        seconds = np.array([row.get(tool, math.nan) for row in table.values()])
        if not np.isnan(seconds).all():
            axis.semilogx(seconds, list(table), "o", color=f"C{index}", label=tool)
            failed = np.flatnonzero(np.isinf(seconds))
            axis.plot(np.full(len(failed), edge * 1.15**index), failed, "x", color=f"C{index}")
    label = f"first-call seconds to {TARGET} nats (× failed)"
    axis.set(xlabel=label, xlim=(1, edge * 1.15 ** len(TOOLS)))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.invert_yaxis()
    axis.grid(axis="y", color="0.9")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=60, help="for each tool's warm runs")
    parser.add_argument("--cap", type=float, default=120, help="seconds for one run")
    parser.add_argument("--only", default="", help="a pattern for the problems' names")
    parser.add_argument("--tools", default="bridge", help="a pattern for the peers' names")
    given = parser.parse_args()
    path = Path(__file__).with_suffix(".csv")
    picture = path.parents[1] / "docs" / "race.png"
    if given.quick:
        SCRATCH.mkdir(exist_ok=True)
        path, picture = SCRATCH / path.name, SCRATCH / picture.name
        given.seeds, given.only = 3, given.only or "sleep study, c|ridge|batting"
    if not given.report:
        if given.quick:
            path.unlink(missing_ok=True)
        problems = {
            name: build
            for name, build in (APPLIED | UNTUNED | RUGGED).items()
            if re.search(given.only, name)
        }
        tools = ["jti", *(tool for tool in PEERS if re.search(given.tools, tool))]
        limits = {"cap": given.cap, "allowance": 0, "seconds": given.seconds, "most": given.seeds}
        run_all(path, problems, tools, limits)
    if not (results := load(path)):
        parser.error(f"{path} holds no runs yet.")
    report(results)
    report_rugged(results)
    plot(results, picture)


if __name__ == "__main__":
    main()
