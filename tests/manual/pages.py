"""The manual's pages and the public docstrings, and the code in them."""

import inspect
import re
import textwrap
from functools import reduce
from pathlib import Path

import flax_inception as fi

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text_of(page):
    return PAGES[page].read_text("utf-8")


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(text_of(page)) if language in languages]


def reference():
    """Each name in the API reference's first column, with its arguments if it lists them."""
    cells = " ".join(re.findall(r"^\| (`.*?) \|", text_of("api.md"), re.MULTILINE))
    return dict(re.findall(r"`(?:fi\.|(?=[A-Z]))([\w.]+)(\(.*?\))?`", cells))


def public(name):
    return reduce(getattr, name.split("."), fi)


def section(name, *titles):
    """The text under such headings of a docstring, as `Args:`."""
    pattern = rf"^(?:{'|'.join(titles)}):\n((?:    .*\n|\n)+)"
    docstring = inspect.cleandoc(public(name).__doc__) + "\n"
    return textwrap.dedent("".join(re.findall(pattern, docstring, re.MULTILINE)))


DOCUMENTED = [name for name in reference() if name != "RECIPES"]  # a dict has no docstring
