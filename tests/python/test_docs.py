"""The examples in the docs run."""

import os
import shutil
import subprocess

import pytest
from pages import ROOT, examples_on, run_examples

import heedful

# These run where their set-up is: test_context_parallel.py, tests/paddle and test_transformers.py.
ELSEWHERE = {"docs/context-parallel.md", "docs/paddle.md", "docs/transformers.md"}
PAGES = {"README.md", *(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))}


@pytest.mark.parametrize("page", sorted(filter(examples_on, PAGES - ELSEWHERE)))
def test_examples_run(page):
    if page == "docs/jax.md":
        pytest.importorskip("jax_support")
        pytest.importorskip("flax")
    run_examples(page)


@pytest.mark.slow
def test_the_julia_example_runs():
    julia = os.environ.get("JULIA") or shutil.which("julia") or shutil.which(ROOT / ".venv/julia/bin/julia")
    if julia is None:
        pytest.skip("there is no Julia; `make test-julia` installs one")
    script = "\n".join([*examples_on("docs/julia.md", "julia"), "@assert size(gradients.k) == size(k)"])
    subprocess.run(
        [julia, "--startup-file=no", "-O0", f"--project={ROOT / 'julia'}", "-e", script],
        env=os.environ | {"HEEDFUL_LIBRARY": str(heedful.library_path())},
        check=True,
    )
