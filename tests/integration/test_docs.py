"""The docs name only commands, options, modules and pages that exist."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from typer.main import get_command

from fedrad.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def list_commands(group=None, prefix="fedrad"):
    """Yield each command's full name and the set of its options."""
    for name, command in (group or get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, f"{prefix} {name}")
        else:
            options = set()
            for parameter in command.params:
                options.update(parameter.opts, parameter.secondary_opts)
            yield f"{prefix} {name}", options


def test_the_reference_lists_every_command():
    listed = re.findall(
        r"^\| `(fedrad[ a-z]*[a-z])", (ROOT / "docs/commands.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(dict(list_commands()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_options_and_links_exist(page):
    text = page.read_text().replace("\\\n", "")
    for name, options in list_commands():
        for line in re.findall(rf"{name} ([^`#\n]*)", text):
            assert set(re.findall(r"--[a-z-]+", line)) <= options, line
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_papers_modules_exist():
    modules = re.findall(
        r"(common|client|server) `([\w.]+)`", (ROOT / "docs/papers.md").read_text()
    )
    assert modules
    for package, module in modules:
        assert find_spec(f"fedrad_{package}.{module}"), module
