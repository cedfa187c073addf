import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from pplflow.cli.main import app

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "deployments",
    "flows",
    "tasks",
    "analysis",
    "storage",
    "scoring",
    "corpora",
    "config",
]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_package_is_listed_for_the_wheel_and_for_mypy():
    folders = {
        file.parent.relative_to(ROOT) for layer in LAYERS for file in (ROOT / layer).rglob("*.py")
    }
    packages = {".".join(("pplflow", *folder.parts)) for folder in folders}
    assert packages == set(PROJECT["tool"]["setuptools"]["packages"])
    assert packages == set(PROJECT["tool"]["mypy"]["packages"])


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    for file in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pplflow."):
                assert node.module.split(".")[1] in LAYERS[LAYERS.index(layer) :], file


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("pplflow.cli.main", "torch transformers prefect duckdb pyarrow pydantic numpy"),
        ("pplflow.storage.connection", "torch prefect pyarrow pydantic pandas"),
        ("pplflow.flows.evaluation", "torch transformers datasets"),
    ],
)
def test_nothing_heavy_is_imported_before_it_is_needed(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert not set(loaded) & set(unwanted.split())


def commands(group, prefix="pplflow"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def test_every_command_and_option_is_documented():
    docs = "".join(page.read_text() for page in PAGES)
    words = [
        word
        for name, command in commands(get_command(app))
        for word in (name, *(o for p in command.params for o in p.opts if o.startswith("--")))
    ]
    assert [word for word in words if word not in docs] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
