"""The API reference, the docstrings and the links agree with the code and with each other."""

import inspect
import re

import pytest
import typer.main

import flax_inception as fi
from flax_inception.cli.commands import app
from tests.manual.pages import DOCUMENTED, FENCE, PAGES, ROOT, public, reference, section, text_of

# What the package's own parts call on a `Model`, and users do not.
PLUMBING = {"to_stored", "stream"}


def parameters(name):
    found = inspect.signature(public(name)).parameters.values()
    own = [each for each in found if each.name not in ("self", "parent")]
    if inspect.isclass(public(name)) and hasattr(public(name), "apply"):
        own.pop()  # Flax's `name`
    return ["**" * (each.kind is each.VAR_KEYWORD) + each.name for each in own]


def test_the_reference_and_the_packages_help_list_every_public_name():
    listed = reference()
    assert {name for name in listed if "." not in name} == set(fi.__all__)
    assert set(fi.__all__) <= set(re.findall(r"\w+", fi.__doc__))
    methods = {name for name, _ in inspect.getmembers(fi.Model, inspect.isfunction)} - PLUMBING
    assert {f"Model.{name}" for name in methods if not name.startswith("_")} <= set(listed)
    for command in typer.main.get_command(app).commands:
        assert f"| `flax-inception {command}" in text_of("api.md")


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_public_name_documents_its_arguments_and_has_an_example(name):
    assert section(name, "Example")
    if listed := reference()[name]:
        assert listed == f"({', '.join(parameters(name))})"
        described = re.findall(r"\w+", section(name, "Args"))
        assert {each.lstrip("*") for each in parameters(name)} <= set(described)


def test_every_field_of_a_recipe_is_described():
    assert set(parameters("Recipe")) <= set(re.findall(r"\w+", section("Recipe", "Args")))


def prose(path):
    return FENCE.sub("", path.read_text("utf-8"))


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_links_to_every_page():
    assert set(re.findall(r"\(docs/(\w+\.md)", text_of("README.md"))) == set(PAGES) - {"README.md"}
