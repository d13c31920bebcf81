"""heedful.paddle. Paddle brings its own OpenMP and BLAS, so its tests get a process without PyTorch."""

import importlib.util

import pytest


@pytest.mark.slow
def test_paddle(run_python, repository):
    if importlib.util.find_spec("paddle") is None:
        pytest.skip("Paddle is not installed")
    printed = run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", "pythonpath=", repository / "tests/paddle"
    )
    assert " passed" in printed
