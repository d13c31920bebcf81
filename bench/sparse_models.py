"""One layer of transformers' sparse models, with random weights: the GPU's time in attention, and in all.

Attention has the published models' sizes. The MLP and DeepSeek's indexer are cut down, to fit the memory.
"""

import argparse
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import heedful.transformers  # noqa: F401

COMMON = {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 64, "mlp_layer_types": ["dense"]}
MODELS: dict[str, dict[str, Any]] = {
    "deepseek_v32": {"index_n_heads": 2},
    "minimax_m3_vl_text": {"layer_types": ["indexed_attention"], "dense_intermediate_size": 64},
}


def report(title: str, model: Any, inputs: Tensor, **arguments: Any) -> None:
    def step() -> None:
        with torch.set_grad_enabled(inputs.requires_grad):
            out = model(inputs_embeds=inputs, **arguments).last_hidden_state
        if inputs.requires_grad:
            out.sum().backward()

    step()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    chooser = model.layers[0].self_attn.indexer
    with (
        chooser.register_forward_pre_hook(lambda *_: start.record()),
        chooser.register_forward_hook(lambda *_: end.record()),
        profile(activities=[ProfilerActivity.CUDA]) as profiler,
    ):
        step()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    ours = sum(event.device_time for event in kernels if event.name.startswith("heedful"))
    whole = sum(event.device_time for event in kernels)
    indexer = start.elapsed_time(end)
    print(
        f"{title:40} all {whole / 1e3:.2f} ms, heedful's kernels {ours / 1e3:.3f}, indexer {indexer:.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--implementations", nargs="+", default=["heedful", "sdpa"])
    arguments = parser.parse_args()
    for kind, sizes in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, **COMMON, **sizes)
        with torch.device("cuda"):
            model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
            prompt = torch.randn(1, arguments.tokens, config.hidden_size, dtype=torch.bfloat16)
        for implementation in arguments.implementations:
            model.set_attn_implementation(implementation)
            title = f"{kind}, {implementation}"
            try:
                report(f"{title}, training", model, prompt.clone().requires_grad_(), use_cache=False)
                report(f"{title}, prefill", model, prompt, use_cache=False)
                with torch.no_grad():
                    cache = model(inputs_embeds=prompt, use_cache=True).past_key_values
                report(f"{title}, decoding", model, prompt[:, :1], past_key_values=cache)
            except torch.OutOfMemoryError:
                print(f"{title} ran out of memory")


if __name__ == "__main__":
    main()
