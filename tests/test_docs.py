"""The manual's examples run, it names everything public, and imports point one way."""

import ast
import doctest
import importlib
import re
from pathlib import Path

import jax
import matplotlib
import pytest

import jaxem

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = sorted((ROOT / "jaxem").rglob("*.py"))
LAYERS = [
    ["numerics"],
    ["data"],
    ["protocols"],
    ["priors", "iterative", "entry"],
    ["families"],
    ["models"],
    ["variational"],
    ["steps"],
    ["algorithms"],
    ["fitting"],
    ["frames"],
    ["analysis"],
    ["plot", "sklearn", "storage"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
GENERIC = {"models": {"families"}, "steps": {"families", "models"}, "algorithms": {"families", "models"}}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        with jax.numpy_dtype_promotion("standard"):  # as readers have it
            exec(compile(example, page.name, "exec"), namespace)


def test_docstring_examples_run():
    for source in SOURCES:
        if ">>>" in source.read_text():
            module = importlib.import_module(".".join(source.relative_to(ROOT).with_suffix("").parts))
            assert not doctest.testmod(module, extraglobs={"jaxem": jaxem}).failed


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_public_name_is_documented():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in jaxem.__all__ if not re.search(rf"`{name}\b", reference)] == []
    assert [name for name in jaxem.__all__ if not getattr(jaxem, name).__doc__] == []


def test_imports_point_one_way():
    wrong = []
    for source in SOURCES:
        own = source.relative_to(ROOT / "jaxem").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(source.read_text())):
            if own != "__init__" and isinstance(node, ast.ImportFrom) and node.module.startswith("jaxem."):
                used = node.module.split(".")[1]
                if LEVEL[used] > LEVEL[own] or used in GENERIC.get("algorithms" if own == "fitting" else own, ()):
                    wrong.append(f"{source.relative_to(ROOT)} imports {node.module}")
    assert wrong == []
