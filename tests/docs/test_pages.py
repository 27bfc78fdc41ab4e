"""The pages lead somewhere, and keep up with the code."""

import ast
import inspect
import re
import types

import pytest
from pages import PAGES, ROOT, blocks, prose

import cleave

SUBMODULES = ["nn", "optim", "init", "models", "torch", "ray"]
ONLY_IMPORTED = {"cleave.models": {"Callable", "Error", "Mapping", "MappingProxyType", "Program"}}


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if "://" not in link and not resolves(link)] == []


def public_names(module):
    if module in ("cleave.torch", "cleave.ray"):  # which cannot be imported without their extras
        path = ROOT / "python" / module.replace(".", "/")
        source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if listed := re.search(r"^__all__ = (\[.*?\])", source.read_text(), re.M | re.S):
            return set(ast.literal_eval(listed[1]))
        return set(re.findall(r"^(?:def|class) ([^\W_]\w*)", source.read_text(), re.M))
    owner = cleave if module == "cleave" else getattr(cleave, module.partition(".")[2])
    names = {
        name
        for name, value in inspect.getmembers(owner)
        if not name.startswith("_") and not isinstance(value, types.ModuleType)
    }
    return names - ONLY_IMPORTED.get(module, set())


@pytest.mark.parametrize("module", ["cleave", *(f"cleave.{name}" for name in SUBMODULES)])
def test_the_api_index_has_exactly_the_public_names(module):
    section = prose("docs/api.md").partition(f"## `{module}`\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]*)\|", section, re.M))
    assert set(re.findall(r"`(\w+)`", first_cells)) == public_names(module)


def test_the_code_that_extending_quotes_is_in_the_files_that_it_links():
    links = re.findall(r"\]\(\.\./(\S+\.cc)\)", prose("docs/extending.md"))
    sources = "".join((ROOT / link).read_text() for link in links)
    record, one_pass = blocks("docs/extending.md", "cpp")
    assert record in sources
    assert one_pass in sources
