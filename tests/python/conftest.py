import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from pages import ROOT

import heedful

settings.register_profile("heedful", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("heedful")


@pytest.fixture(scope="session")
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device("cuda")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("cuda")


@pytest.fixture(autouse=True)
def _seeded():
    # torch.manual_seed may import the compiler, which takes seconds.
    torch.default_generator.manual_seed(0)
    torch.cuda.manual_seed(0)


@pytest.fixture(scope="session")
def repository():
    return ROOT


@pytest.fixture(scope="session")
def run_python():
    """Runs a new interpreter that imports the package under test, and returns what it printed."""

    def run(*arguments, status=0, **variables):
        paths = [Path(heedful.__file__).parents[1], Path(__file__).parent, os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))} | variables
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=600, check=False
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
