"""torchtitan's small Llama, through examples/torchtitan_llama.py."""

import importlib
from unittest import mock

import pytest

from heedful.torch import _kernels

pytestmark = pytest.mark.slow


@pytest.fixture
def example(repository, monkeypatch):
    pytest.importorskip("torchtitan")
    monkeypatch.syspath_prepend(repository / "examples")
    return importlib.import_module("torchtitan_llama")


def test_the_loss_follows_that_of_torchtitans_own_attention(example, device):
    steps, layers = 30, 6
    with mock.patch.object(_kernels, "forward", wraps=_kernels.forward) as forward:
        theirs = list(example.losses(False, steps, device))
        assert forward.call_count == 0
        ours = list(example.losses(True, steps, device))
    # Once for each layer: checkpointing did not run it again.
    assert forward.call_count == steps * layers
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] < 0.6 * ours[0]


def test_the_command_line_flag_reaches_the_trainers_configuration(example):
    from torchtitan.config import ConfigManager, apply_overrides

    flag = next(line for line in example.__doc__.splitlines() if "--override" in line).split()
    config = ConfigManager().parse_args(
        ["--module", "llama3", "--config", "llama3_debugmodel_varlen_attn", *flag]
    )
    apply_overrides(config.override, config)
    assert isinstance(config.activation_checkpoint, example.HeedfulCheckpointing.Config)
    for layer in config.model_spec.model.layers:
        assert isinstance(layer.attention.inner_attention, example.HeedfulAttention.Config)
