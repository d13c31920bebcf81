"""Dropout's default seed, from the generator of a tensor's device."""

import torch
from torch import Tensor

from heedful import _native

_BOUND = 2**63 - 1


def new_seed(like: Tensor) -> Tensor:
    """It is drawn on the device, so that each replay of a CUDA graph draws anew."""
    return torch.randint(_BOUND, size=(), device=like.device)


def _draw_on_host(generator: torch.Generator) -> int:
    """What new_seed() would draw from a GPU's generator, which moves on as far."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return _native.philox(generator.initial_seed(), offset // 4) % _BOUND


class _Agreement:
    """Whether this PyTorch draws as _draw_on_host() does. It says no until the GPU has answered, unawaited.

    A checkpoint's two runs may draw in different ways, and a different seed would give wrong gradients.
    """

    def __init__(self) -> None:
        self._holds = False
        self._trial: tuple[Tensor, int] | None = None

    def holds(self, like: Tensor) -> bool:
        if not self._holds:
            answer, expected = self._trial = self._trial or self._start_trial(like.device)
            self._holds = int(answer) == expected
        return self._holds

    @staticmethod
    def _start_trial(device: torch.device) -> tuple[Tensor, int]:
        on_gpu, on_host = (torch.Generator(device).manual_seed(0xFEDCBA9876543210) for _ in range(2))
        for _ in range(2):  # the second draw shows how far the first one moved
            drawn = torch.randint(_BOUND, size=(), generator=on_gpu, device=device)
            expected = _draw_on_host(on_host)
        return torch.full((), -1, pin_memory=True).copy_(drawn, non_blocking=True), expected


_agreement = _Agreement()


def eager_seed(like: Tensor) -> Tensor | int:
    """The value of new_seed(), if possible without its launch, which is half of a call's host time."""
    if (
        like.is_cuda
        and (index := like.get_device()) == torch._C._cuda_getDevice()
        and not torch._C._cuda_isCurrentStreamCapturing()
        and _agreement.holds(like)
    ):
        return _draw_on_host(torch.cuda.default_generators[index])
    return new_seed(like)
