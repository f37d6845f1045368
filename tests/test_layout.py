"""Imports run down the table in docs/architecture.md, and never up."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
TABLE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
LEVELS = {
    folder: level
    for level, row in enumerate(re.findall(r"^\| (`\w+/`.*?) \|", TABLE, re.MULTILINE))
    for folder in re.findall(r"\w+", row)
}


def imports():
    """Each folder with the modules that its files import from jti's other folders."""
    for path in ROOT.glob("jti/*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jti."):
                yield path.relative_to(ROOT).parts[1], node.module.split(".")[1], node.module


def test_no_import_runs_up():
    upward = {
        (folder, module)
        for folder, other, module in imports()
        if LEVELS[other] < LEVELS[folder] and module != "jti.checks.thresholds"
    }
    assert upward == set()


def test_apps_use_only_the_public_names_and_support():
    used = {other for folder, other, _ in imports() if folder in ("apps", "cli")}
    assert used == {"apps", "cli", "support"}
