"""Every example in the README, the docs, the docstrings and `examples` runs."""

import dataclasses
import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest

import lsq_xp as lsq
from tests.conftest import needs

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if ">>> " in page.read_text()
]


MODULES = {
    inspect.getmodule(public)
    for public in map(vars(lsq).get, lsq.__all__)
    if ">>> " in public.__doc__
}


@pytest.mark.parametrize("module", sorted(MODULES, key=str), ids=lambda module: module.__name__)
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page):
    text = "\n".join(re.findall(r"```pycon\n(.*?)```", page.read_text(), re.DOTALL))
    for module in re.findall(
        r">>> (?:import|from) (jax|torch|dask|xarray|sklearn|statsmodels)", text
    ):
        needs(module)
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("name", lsq.__all__)
def test_the_reference_is_complete(name):
    page, public = (ROOT / "docs" / "api.md").read_text(), getattr(lsq, name)
    assert f"`{name}" in page
    if inspect.isfunction(public):
        signature = inspect.signature(public)
        bare = [own.replace(annotation=own.empty) for own in signature.parameters.values()]
        assert f"`{name}{inspect.Signature(bare)}`" in page
    elif dataclasses.is_dataclass(public):
        (row,) = re.findall(rf"^\| [^|]*`{name}`.*", page.partition("## Results")[2], re.MULTILINE)
        shown = {field.name for field in dataclasses.fields(public) if field.name[0] != "_"}
        assert shown - {"status"} <= set(re.findall(r"`(\w+)`", row))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_batch_example():
    names = runpy.run_path(f"{ROOT}/examples/batch_fit.py")
    assert names["fit"].ok.all()
    assert 0.93 < (names["errors"] < 2).mean() < 0.95  # Student's t at about 19 degrees of freedom


def test_the_jax_example(capsys):
    needs("jax")
    runpy.run_path(f"{ROOT}/examples/ridge_head.py")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 10


def test_the_examples_that_draw(tmp_path):
    needs("matplotlib")
    runpy.run_path(f"{ROOT}/examples/plots.py")["draw"](tmp_path)
    fit, truth = runpy.run_path(f"{ROOT}/examples/image_stack.py")["main"](tmp_path / "maps.png")
    assert len(list(tmp_path.glob("*.png"))) == 4
    assert abs(fit.params / truth - 1).max() < 0.15
