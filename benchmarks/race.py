"""First-call seconds to 0.05 nats on real models, beside other tools.

python -m benchmarks.race            # run it again to resume
python -m benchmarks.race --quick    # three problems, three seeds
python -m benchmarks.race --report   # the table and the picture, from race.csv

Each tool has a fresh process for each problem. Its first run is timed cold, and the later ones
give its error and its warm time.
"""

import argparse
import csv
import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import gallery
from benchmarks.applied import APPLIED
from benchmarks.common import SCRATCH, machine, print_header, print_row
from benchmarks.peers import PEERS, USUAL_NUTS, ours
from benchmarks.problems import MissingData
from benchmarks.trials import measure

TARGET, MISS = 0.05, 0.5  # in nats
MOST_MISSES = 0.2  # of the runs; so few are left out, since a user might have noticed them
CAP_SECONDS = 120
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
TOOLS = {"jti": (ours, [TARGET]), **PEERS}


def load(path):
    """By problem and then (tool, budget), an array with a row for each seed."""
    cells = defaultdict(lambda: defaultdict(list))
    if path.exists():
        with path.open(newline="") as file:
            for problem, tool, budget, *numbers in list(csv.reader(file))[1:]:
                cells[problem][tool, budget].append(list(map(float, numbers)))
    return {name: {key: np.array(rows) for key, rows in own.items()} for name, own in cells.items()}


def run_all(path, problems, tools, seeds, seconds):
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
                limits = {"cap": CAP_SECONDS, "allowance": 0, "seconds": seconds, "most": seeds}
                rows, stop = measure(build, TOOLS[tool][0], budget, **limits)
                for row in [[math.nan] * 3] * 3 if stop else rows:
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
    if np.mean(~near) > MOST_MISSES:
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
        ratios += [ratio] * (0 < ratio < math.inf)
        cells = ["failed" if row.get(tool) == math.inf else row.get(tool, "–") for tool in tools]
        print_row(name, *cells, ratio if 0 < ratio < math.inf else "–")
    print_row("**geometric mean**", *[""] * len(tools), float(np.exp(np.mean(np.log(ratios)))))


def plot(results, path):
    import matplotlib.pyplot as plt

    table = scores(results)
    figure, axis = plt.subplots(figsize=(7, 1.2 + 0.24 * len(table)), layout="constrained")
    edge = 2 * max(value for row in table.values() for value in row.values() if value < math.inf)
    for index, tool in enumerate(TOOLS):
        seconds = np.array([row.get(tool, math.nan) for row in table.values()])
        if not np.isnan(seconds).all():
            axis.semilogx(seconds, list(table), "o", color=f"C{index}", label=tool)
            for place in np.flatnonzero(np.isinf(seconds)):
                axis.text(edge, place, "failed", color=f"C{index}", ha="right", va="center")
    axis.set(xlabel=f"first-call seconds to {TARGET} nats", xlim=(1, 1.1 * edge))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.invert_yaxis()
    axis.grid(axis="y", color="0.9")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=60, help="for each tool's warm runs")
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
            for name, build in (APPLIED | UNTUNED).items()
            if re.search(given.only, name)
        }
        tools = ["jti", *(tool for tool in PEERS if re.search(given.tools, tool))]
        run_all(path, problems, tools, given.seeds, given.seconds)
    if not (results := load(path)):
        parser.error(f"{path} holds no runs yet.")
    report(results)
    plot(results, picture)


if __name__ == "__main__":
    main()
