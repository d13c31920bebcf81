"""heedful as the inner attention of torchtitan 0.3, with no change to torchtitan or to the model.

To train with it, put this folder on PYTHONPATH, choose a configuration with the varlen back end, and add
    --override.imports torchtitan_llama.heedful_attention,torchtitan_llama.heedful_checkpointing

Run by itself, this trains torchtitan's small Llama on heedful and on its own SDPA, and prints both losses.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchtitan.config import OverrideConfig, apply_overrides, derive, override
from torchtitan.distributed.activation_checkpoint import SelectiveAC
from torchtitan.models.common.attention import ScaledDotProductAttention, VarlenAttention, VarlenMetadata
from torchtitan.models.llama3 import model_registry
from torchtitan.protocols.module import Module

import heedful.torch


class HeedfulAttention(Module):
    # Models make the documents' offsets for any configuration that derives from this one.
    @dataclass(kw_only=True, slots=True)
    class Config(VarlenAttention.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__()
        left, right = config.window_size
        self.window = None if left < 0 else left, None if right < 0 else right

    def forward(
        self,
        q_BLNH: Tensor,  # torchtitan's tensor parallelism finds the inputs by these names
        k_BLNH: Tensor,
        v_BLNH: Tensor,
        *,
        attention_masks: VarlenMetadata,
        scale: float | None = None,
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
        enable_gqa: bool = False,  # heedful needs no telling
    ) -> Tensor:
        out, lse = heedful.torch.attention(
            q_BLNH.flatten(0, 1),
            k_BLNH.flatten(0, 1),
            v_BLNH.flatten(0, 1),
            scale=scale,
            window=self.window,
            q_offsets=attention_masks.cu_seq_q,
            kv_offsets=attention_masks.cu_seq_k,
            max_q_len=attention_masks.max_q,
            max_kv_len=attention_masks.max_k,
            return_lse=True,
        )
        rows = q_BLNH.shape[:2]
        out = out.unflatten(0, rows)
        return out if out_transform is None else out_transform(out, lse.T.unflatten(0, rows))


class HeedfulCheckpointing(SelectiveAC):
    """Saves attention's results, as torchtitan does for the operators that it knows."""

    @dataclass(kw_only=True, slots=True)
    class Config(SelectiveAC.Config):
        pass

    def get_save_ops(self) -> set[Any]:
        return {*super().get_save_ops(), torch.ops.heedful.attention.default}


@override(target=VarlenAttention.Config, description="heedful attention")
def heedful_attention(config: VarlenAttention.Config) -> Any:
    return derive(config, HeedfulAttention.Config)


@override(target=SelectiveAC.Config, description="Save heedful's attention")
def heedful_checkpointing(config: SelectiveAC.Config) -> Any:
    return derive(config, HeedfulCheckpointing.Config)


def small_llama(on_heedful: bool, device: torch.device) -> Any:
    config = model_registry("debugmodel", attn_backend="varlen").model
    if on_heedful:
        apply_overrides(OverrideConfig(imports=[f"{__name__}.heedful_attention"]), config)
    else:
        for layer in config.layers:
            layer.attention.inner_attention = ScaledDotProductAttention.Config()
    torch.manual_seed(0)
    model = config.build()
    model.init_states()
    if on_heedful:
        HeedfulCheckpointing.Config().build().apply(model)
    return model.to(device)


def documents(generator: torch.Generator, device: torch.device) -> list[Tensor]:
    """Each repeats a short random motif, which only attention can continue."""
    lengths = torch.randint(16, 64, (4,), generator=generator).tolist()
    return [torch.randint(64, (8,), generator=generator).repeat(8)[:length].to(device) for length in lengths]


def losses(on_heedful: bool, steps: int, device: torch.device) -> Iterator[float]:
    model, generator = small_llama(on_heedful, device), torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=8e-4)
    for _ in range(steps):
        batch = documents(generator, device)
        inputs = [document[None, :-1] for document in batch]
        if on_heedful:
            positions = torch.cat([torch.arange(row.shape[1], device=device) for row in inputs])[None]
            logits = model(torch.cat(inputs, 1), positions, model.get_attention_masks(positions))
        else:  # torchtitan's SDPA cannot take packed documents, and its other kinds train only on a GPU
            logits = torch.cat([model(row) for row in inputs], 1)
        loss = torch.nn.functional.cross_entropy(logits[0], torch.cat([document[1:] for document in batch]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    curves = [losses(on_heedful, arguments.steps, arguments.device) for on_heedful in (True, False)]
    print("step  heedful     sdpa")
    for step, (ours, theirs) in enumerate(zip(*curves, strict=True), 1):
        print(f"{step:4} {ours:8.5f} {theirs:8.5f}", flush=True)


if __name__ == "__main__":
    main()
