"""The manual's examples, the README's example and the notebooks all run."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import jti
from benchmarks.problems import SCHOOLS

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_give_reliable_results(page, tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    for mark, module in {
        "pymc": "pymc",
        "plots": "matplotlib",
        "to_arviz": "arviz",
        "find_footprints": "shapely",
    }.items():
        if mark in code:
            pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile(code, page.name, "exec"), names)
    results = [value for value in names.values() if isinstance(value, jti.Result)]
    assert results or names["footprints"].areas == pytest.approx([150], rel=0.05)
    assert all(result.reliable for result in results)


def test_the_readmes_command_prints_both_evidences(capsys):
    runpy.run_path(str(ROOT / "examples" / "eight_schools.py"))
    printed = dict(re.findall(r"^(\w+) +(-[\d.]+) ±", capsys.readouterr().out, re.MULTILINE))
    pooled = stats.multivariate_normal.logpdf(SCHOOLS[0], cov=25 + np.diag(SCHOOLS[1] ** 2))
    assert float(printed["pooled"]) == pytest.approx(pooled, abs=0.04)
    assert float(printed["hierarchical"]) == pytest.approx(-31.2157, abs=0.04)


@pytest.mark.slow
def test_the_pines_repel_and_gamma_one_is_the_poisson_fit(public, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(public("swedish_pines.csv"))])
    runpy.run_path(str(ROOT / "examples" / "swedish_pines.py"))
    lines = capsys.readouterr().out.splitlines()[1:]
    gamma, beta, height = np.loadtxt(lines, usecols=range(3)).T
    assert beta[-1] == pytest.approx(71 / 9600, rel=0.05)
    assert height[-1] == pytest.approx(0, abs=0.05)
    assert 0.05 < gamma[height.argmax()] < 0.5


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    names = jti.__all__ + jti.plots.__all__ + jti.quadrature.__all__
    assert [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", reference)] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_notebook_runs_and_draws(path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
