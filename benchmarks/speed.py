"""Seconds to 0.01 nats, beside other tools, each in a process of its own.

python -m benchmarks.speed            # about two hours; run it again to resume
python -m benchmarks.speed --quick    # minutes
python -m benchmarks.speed --report   # the tables and the plot, from what has been measured
"""

import json
import math
import re
import time

import numpy as np

from benchmarks.common import SCRATCH, machine, parser_for, print_header, print_row
from benchmarks.peers import OURS, PEERS, USUAL_NUTS
from benchmarks.problems import HELD_OUT, PROBLEMS, MissingData
from benchmarks.trials import measure

UNIMODAL = [
    "radiata 1",
    "pima 2",
    "eight schools",
    "german credit",
    "sonar",
    "regression 50",
    "cox process",
    "poisson hierarchy",
    "regression 16",
]
NAMES = [*UNIMODAL[:6], "galaxies 3", "two unequal modes", "eggbox", *HELD_OUT, "cox process"]
POPULATION_TOOLS = ["BlackJAX SMC", "BlackJAX nested", "JAXNS", "dynesty", "nautilus"]
CAP_RATIO = 20
COMPILE_ALLOWANCE = {"dynesty": 1, "nautilus": 1, "JAXNS": 35}  # seconds; 8 for the rest


def target(name):
    return 0.1 if name == "cox process" else 0.01


def summarize(name, cell):
    values, evaluations, seconds = np.array(cell["rows"]).T
    errors = values - cell["truth"]
    if cell["tool"] == "NUTS + bridge" and name in UNIMODAL and (np.abs(errors) < 1).sum() > 1:
        errors = errors[np.abs(errors) < 1]  # a stuck chain, which its user would have noticed
    squared = (
        errors.var(ddof=1)
        + max(abs(errors.mean()) - 2 * cell["truth_error"], 0) ** 2
        - errors.var(ddof=1) / len(errors)
    )
    warm = float(seconds[1:].mean())
    score = warm * max(1, squared / target(name) ** 2) if np.isfinite(squared) else math.inf
    return {
        "score": score,
        "warm": warm,
        "rmse": math.sqrt(squared),
        "cold": seconds[0],
        "evaluations": evaluations.mean(),
        "seeds": len(values),
    }


def run_all(results, path, names, tools, seconds, deadline=math.inf):
    for name in names:
        if time.monotonic() > deadline:
            return
        try:
            problem = PROBLEMS[name]()
        except MissingData as reason:
            print(f"{name}: skipped, {reason}")
            continue
        cells = results.setdefault(name, {})
        for tool in tools:
            if tool == "jti reference" and name not in UNIMODAL:
                continue
            for budget in [target(name)] if tool in OURS else PEERS[tool][1]:
                label = f"{tool}; {budget}"
                if tool != "jti" and time.monotonic() > deadline:
                    return
                if label not in cells:
                    cap = 3600.0
                    if tool not in OURS:
                        own = summarize(name, cells[f"jti; {target(name)}"])["score"]
                        cap = max(CAP_RATIO * own, seconds / 3, 3)
                    rows, stop = measure(
                        PROBLEMS[name],
                        OURS.get(tool) or PEERS[tool][0],
                        budget,
                        cap=cap,
                        allowance=COMPILE_ALLOWANCE.get(tool, 8),
                        seconds=seconds * (2 if tool in OURS else 1),
                        most=40,
                    )
                    cells[label] = {
                        "tool": tool,
                        "rows": rows,
                        "stop": stop,
                        "cap": cap,
                        "truth": problem.truth,
                        "truth_error": problem.truth_error,
                    }
                    path.write_text(json.dumps(results))
                    print(
                        name,
                        label,
                        stop
                        or {
                            key: float(f"{value:.3g}")
                            for key, value in summarize(name, cells[label]).items()
                        },
                        flush=True,
                    )
                if cells[label]["stop"] and tool != "NUTS + bridge":
                    break


def best(name, cells, tools):
    """The label and summary of the tools' best finished cell."""
    finished = [
        (label, summarize(name, cell))
        for label, cell in cells.items()
        if cell["tool"] in tools and not cell["stop"]
    ]
    return min(finished, key=lambda pair: pair[1]["score"], default=(None, None))


def _ratios(name, cells):
    """How many times faster jti is, for each column of the first table."""
    own = best(name, cells, ["jti"])[1]["score"]
    population = best(name, cells, POPULATION_TOOLS)[1]
    caps = [
        cell["cap"] for cell in cells.values() if cell["tool"] in POPULATION_TOOLS and cell["stop"]
    ]
    ratios = [None] * 4
    if population:
        ratios[:2] = population["score"] / own, min([population["score"], *caps]) / own
    if name in UNIMODAL:
        usual = {label: cell for label, cell in cells.items() if label.endswith(str(USUAL_NUTS))}
        if peer := best(name, usual, PEERS)[1]:
            ratios[2] = peer["score"] / own
        if (peer := best(name, cells, ["NUTS + bridge"])[1]) and (
            reference := best(name, cells, ["jti reference"])[1]
        ):
            ratios[3] = peer["score"] / reference["score"]
    return ratios


def report(results):
    print(machine(), end="\n\n")
    titles = (
        "best SMC or nested",
        "the same, at worst",
        "usual NUTS + bridge",
        "best NUTS + bridge, against `path='reference'`",
    )
    print_header("problem", "jti, seconds", *(f"× {title}" for title in titles))
    table = [_ratios(name, cells) for name, cells in results.items()]
    for (name, cells), ratios in zip(results.items(), table):
        print_row(name, best(name, cells, ["jti"])[1]["score"], *(ratio or "–" for ratio in ratios))
    columns = [list(filter(None, column)) for column in zip(*table)]
    print_row(
        "**geometric mean**",
        "",
        *(float(np.exp(np.mean(np.log(column)))) if column else "–" for column in columns),
    )
    print()
    print_header(
        "problem",
        "tool; budget",
        "seconds to target",
        "warm",
        "RMSE",
        "cold",
        "evaluations",
        "seeds",
    )
    for name, cells in results.items():
        stopped = []
        for tool in [*OURS, *PEERS]:
            label, found = best(name, cells, [tool])
            if found:
                *figures, evaluations, seeds = found.values()
                print_row(
                    name,
                    label,
                    *figures,
                    "–" if math.isnan(evaluations) else f"{evaluations:,.0f}",
                    seeds,
                )
            else:
                stopped += [
                    (tool, cell["stop"]) for cell in cells.values() if cell["tool"] == tool
                ][:1]
        for reason in dict.fromkeys(stop for _, stop in stopped):
            print_row(
                name, ", ".join(tool for tool, stop in stopped if stop == reason), reason, *[""] * 5
            )


def plot(results, path):
    import matplotlib.pyplot as plt

    rows = math.ceil((len(results) + 1) / 4)
    figure, axes = plt.subplots(rows, 4, figsize=(12, 2.6 * rows), layout="constrained")
    handles = {}
    for axis, (name, cells) in zip(axes.flat, results.items()):
        for index, tool in enumerate([*OURS, *PEERS]):
            found = [
                summarize(name, cell)
                for cell in cells.values()
                if cell["tool"] == tool and not cell["stop"]
            ]
            if found:
                points = [[cell[key] for cell in found] for key in ("warm", "rmse")]
                (handles[tool],) = axis.loglog(
                    *points,
                    "*" if tool in OURS else "o-",
                    color=f"C{index}",
                    markersize=11 if tool in OURS else 5,
                )
        axis.axhline(target(name), color="grey", linestyle=":")
        axis.set_title(name)
        axis.minorticks_off()
    for axis in axes.flat[len(results) :]:
        axis.axis("off")
    axes.flat[len(results)].legend(handles.values(), handles, loc="center")
    figure.supxlabel("warm seconds")
    figure.supylabel("RMSE of log Z, nats")
    figure.savefig(path, dpi=80)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--fresh", action="store_true", help="forget earlier measurements")
    parser.add_argument("--seconds", type=float, default=45, help="to spend on each tool's seeds")
    parser.add_argument("--only", default="", help="a pattern for the problems' names")
    parser.add_argument("--tools", default="", help="a pattern for the peers' names")
    given = parser.parse_args()
    if given.quick:
        given.seconds, given.only = 3, given.only or "pima|schools|sonar|unequal"
        given.tools = given.tools or "bridge|SMC"
    SCRATCH.mkdir(exist_ok=True)
    path = SCRATCH / ("speed_quick.json" if given.quick else "speed.json")
    resuming = path.exists() and (given.report or not (given.fresh or given.quick))
    results = json.loads(path.read_text()) if resuming else {}
    if not given.report:
        names = [name for name in NAMES if re.search(given.only, name)]
        tools = [*OURS, *(tool for tool in PEERS if re.search(given.tools, tool))]
        run_all(results, path, names, tools, given.seconds)
    report(results)
    plot(results, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
