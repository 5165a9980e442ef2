"""Read the commands of the guides in `docs/`, and run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support import scans

DOCS = Path(__file__).parents[2] / "docs"


ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def read_code_blocks(page, language="sh"):
    """Return the page's fenced code blocks in `language`."""
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def read_commands(page):
    """Return the commands in the page's code blocks, then those in its tables' last columns."""
    lines = "".join(read_code_blocks(page)).replace("\\\n", "").splitlines()
    return lines + re.findall(
        r"\| `(fedrad [^`]*)`[^|]*\|$", (DOCS / page).read_text(), re.MULTILINE
    )


def fill_placeholders(command, placeholders):
    """Return `command` with each key of `placeholders` replaced by its value."""
    for placeholder, value in placeholders.items():
        command = command.replace(placeholder, str(value))
    return command


def start_guide_command(directory, command, placeholders):
    """Start a shell command in `directory`, and return its process."""
    command = f"exec {fill_placeholders(command, placeholders)}"
    return subprocess.Popen(command, shell=True, cwd=directory, env=ENVIRONMENT)


def run_guide_command(directory, command, placeholders):
    """Run a shell command in `directory`, and assert that it succeeds."""
    assert start_guide_command(directory, command, placeholders).wait(300) == 0, command
    if command.startswith("fedrad init"):  # the guide tells the reader to edit the file
        path = directory / "study.yaml"
        changes = scans.SETTINGS | {"rounds": 1, "training": {"samples_per_case": 1}}
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))
