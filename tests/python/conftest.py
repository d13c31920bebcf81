import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from pages import ROOT

import heedful

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # several hosts import ONNX Runtime if it is installed
# Inductor would build and load a probe for each of the processor's instruction sets.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
settings.register_profile("heedful", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("heedful")

# MKL picks each function's kernel at its first call. If threads race to that call, one may get a kernel with
# half the digits, and so spoil a reference.
for name in ("cos", "erf", "exp", "log", "sin", "sqrt", "tanh"):
    for dtype in (torch.float32, torch.float64):
        getattr(torch, name)(torch.ones(1, dtype=dtype))

# `make test-gpu` takes the GPU cases of these: each front end's way to the kernels, streams and graphs.
QUICK_ON_A_GPU = {
    "test_pages_equal_the_gathered_cache",
    "test_merged_parts_equal_the_whole",
    "test_causal_conventions",
    "test_each_replay_draws_a_new_mask_for_both_passes",
    "test_a_graph_trains_on_any_packing",
    "test_work_is_queued_on_the_current_stream",
    "test_kvcache_replays_in_a_cuda_graph",
    "test_functions_combine_with_options",
    "test_a_graph_replays_functions_on_new_values",
    "test_a_graph_follows_a_new_mix_of_decodes_and_prefills",
    "test_scores_and_merge_rebuild_attention",
}


def pytest_itemcollected(item):
    if getattr(item, "originalname", None) in QUICK_ON_A_GPU and "cpu" not in item.name:
        item.add_marker("quick_gpu")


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
