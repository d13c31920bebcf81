"""One send and one receive, which run while the caller computes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Transfer:
    """Starts sending `outgoing` to `target`, and receiving tensors of `shapes` from `source`.

    `like` has their dtype and device. With `always`, a message goes both ways even if it carries nothing:
    NCCL needs every rank to take part in a group's first operation.
    """

    def __init__(
        self,
        group: Any,
        like: Tensor,
        outgoing: Sequence[Tensor],
        target: int,
        shapes: Sequence[Sequence[int]],
        source: int,
        tag: int,
        always: bool = False,
    ) -> None:
        self._device, self._shapes = like.device, shapes
        # gloo sends only from the host's memory.
        wire = torch.device("cpu") if dist.get_backend(group) == "gloo" else like.device
        self._sent = like.new_empty(max(sum(x.numel() for x in outgoing), int(always)))
        for place, tensor in zip(_views(self._sent, [x.shape for x in outgoing]), outgoing, strict=True):
            place.copy_(tensor)
        self._sent = self._sent.to(wire)
        self._received = like.new_empty(max(sum(map(math.prod, shapes)), int(always)), device=wire)
        sides = (dist.isend, self._sent, target), (dist.irecv, self._received, source)
        operations = [
            dist.P2POp(operation, buffer, group=group, tag=tag, group_peer=peer)
            for operation, buffer, peer in sides
            if buffer.numel() > 0
        ]
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> list[Tensor]:
        """With NCCL it is the stream that waits, and not the host."""
        for request in self._requests:
            request.wait()
        return _views(self._received.to(self._device), self._shapes)


def _views(buffer: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    sizes = [math.prod(shape) for shape in shapes]
    parts = buffer[: sum(sizes)].split(sizes)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
