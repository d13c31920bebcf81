"""Prints the path of a Python that has the packages of the named files in requirements/.

That is the checkout's .venv, made and filled as needed. If there is none and this Python has the packages
already, it is this one, so that nothing needs a network.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
TESTED_TORCH = "torch==2.13.0"
LIST_INSTALLED = (
    "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
)


def requirements(groups: list[str]) -> list[str]:
    lines = [
        line for group in groups for line in (ROOT / f"requirements/{group}.txt").read_text().splitlines()
    ]
    return [line.strip() for line in lines if line.strip() and not line.startswith("#")]


def missing(python: Path, wanted: list[str]) -> list[str]:
    """Only names and exact pins are compared."""
    listed = subprocess.run([python, "-c", LIST_INSTALLED], check=True, capture_output=True, text=True).stdout
    pins = listed.lower().replace("_", "-").split()
    present = {*pins, *(pin.partition("==")[0] for pin in pins)}
    return [line for line in wanted if re.split("[<>~;]", line.lower().replace("_", "-"))[0] not in present]


def install(python: Path, packages: list[str]) -> bool:
    print("Installing", *packages, "into .venv", file=sys.stderr, flush=True)
    command = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    return subprocess.run([*command, *packages], stdout=sys.stderr, check=False).returncode == 0


def create_venv() -> None:
    if subprocess.run([sys.executable, "-m", "venv", VENV], stdout=sys.stderr, check=False).returncode != 0:
        shutil.rmtree(VENV, ignore_errors=True)
        sys.exit("Could not create .venv. On Debian and Ubuntu, install python3-venv and python3-dev.")


def try_to_install(python: Path, group: str) -> None:
    flags = ["--no-deps"] if group.endswith("-alone") else []
    if (packages := missing(python, requirements([group]))) and not install(python, [*flags, *packages]):
        if os.environ.get("CI"):
            sys.exit(f"Could not install {', '.join(packages)}, and CI skips nothing for want of a package.")
        print("Going on without", *packages, file=sys.stderr)


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("heedful needs Python 3.10 or later; name one with `make PYTHON=...`.")
    needed = requirements([group for group in sys.argv[1:] if not group.startswith("optional")])
    python = VENV / "bin/python"
    if not python.exists():
        if not missing(Path(sys.executable), needed):
            print(sys.executable)
            return
        create_venv()
    if missing(python, ["torch"]) and not install(python, [TESTED_TORCH]):
        install(python, ["torch>=2.11"])
    if (packages := missing(python, needed)) and not install(python, packages):
        sys.exit(f"Could not install {', '.join(packages)}.")
    for group in sys.argv[1:]:
        if group.startswith("optional"):
            try_to_install(python, group)
    print(python)


if __name__ == "__main__":
    main()
