"""Virtual environments for peers whose dependencies conflict with fedrad's."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def install_peer(name: str, requirement: str, shared_packages: tuple[str, ...]) -> Path:
    """Install `requirement` once into `.venv-NAME` or `$FEDRAD_NAME_ENV`, and return its Python.

    `shared_packages` are pinned to this environment's versions, so that both sides use the same.
    """
    default_directory = REPOSITORY_ROOT / f".venv-{name}"
    directory = Path(os.environ.get(f"FEDRAD_{name.upper()}_ENV", default_directory))
    python, marker = directory / "bin/python", directory / "installed"
    if not marker.exists():
        pins = [f"{package}=={version(package).partition('+')[0]}" for package in shared_packages]
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([python, "-m", "pip", "install", "-qq", requirement, *pins], check=True)
        marker.touch()
    return python
