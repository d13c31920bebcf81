import gc
import os
from collections.abc import Callable

import torch

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop


def _settle_autograd(device: torch.device) -> None:
    """Autograd's GPU thread may free a pass's gradients late, but does so before it runs the next pass."""
    nothing = torch.empty(0, device=device, requires_grad=True)
    torch.autograd.backward(nothing, nothing.detach())


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most that `step` holds at once of PyTorch's allocator, which gives heedful its workspace too."""
    # Older garbage, freed during the step, would hide what the step takes.
    _settle_autograd(device)
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
