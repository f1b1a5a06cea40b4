"""Run the Python blocks of the README and of each page, in order, and the docstrings' examples."""

import doctest
import re
import sys
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot as plt
import pytest

import mapreg

DOCS = Path(__file__).parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("page")  # so that classes defined on the page can be pickled
    monkeypatch.setitem(sys.modules, "page", module)
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # tracebacks give the page's lines
        exec(compile(padding + block[1], page, "exec"), vars(module))
    plt.close("all")


def test_docstrings():
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    modules = mapreg.likelihoods, mapreg.priors, mapreg.linear_model, mapreg.conjugate, mapreg.plot
    for module in mapreg, *modules:
        for name in module.__all__:
            text = getattr(module, name).__doc__
            runner.run(parser.get_doctest(text, dict(vars(module)), name, None, 0))
    failed, attempted = runner.summarize()
    assert attempted
    assert not failed
