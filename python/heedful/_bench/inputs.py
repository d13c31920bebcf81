"""The tensors of a workload."""

import itertools
from typing import Any

import torch
from torch import Tensor

from heedful._bench.workloads import Workload
from heedful._options import DIFFERENTIABLE


class Inputs:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        # torch.manual_seed may import the compiler, which takes seconds.
        (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(0)
        self.tensors = {
            name: self._make(name, shape, getattr(torch, dtype))
            for name, (shape, dtype) in workload.arrays().items()
        }
        self.trained = {n: self.tensors[n] for n in DIFFERENTIABLE if workload.train and n in self.tensors}
        for tensor in self.trained.values():
            tensor.requires_grad_()
        self.q, self.k, self.v = (self.tensors[name] for name in "qkv")

    def _make(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        workload = self.workload
        place: dict[str, Any] = {"dtype": dtype, "device": self.device}
        if name.endswith(("_lengths", "_offsets")):
            lengths = workload.q_lengths if name.startswith("q") else workload.kv_lengths
            values = lengths if name.endswith("_lengths") else [0, *itertools.accumulate(lengths)]
            return torch.tensor(values, **place)
        if name == "page_table":
            return torch.randperm(shape[0] * shape[1], **place).view(shape)
        if name == "alibi":
            return 2 ** (-8 * torch.arange(1, shape[0] + 1, **place) / shape[0])
        if name == "mask":
            documents = torch.tensor(workload.documents, device=self.device)
            return (documents[:, None] == documents).tril().expand(shape).contiguous()
        return torch.randn(shape, **place)

    def rows(self, name: str, tensor: Tensor, sequence: int) -> Tensor:
        """The used rows of one sequence, in a tensor shaped like q, k or v. A view, unless it is paged."""
        workload = self.workload
        lengths = workload.q_lengths if name == "q" else workload.kv_lengths
        if workload.layout == "packed":
            return tensor.narrow(0, sum(lengths[:sequence]), lengths[sequence])
        if workload.page_size and name != "q":
            return tensor[self.tensors["page_table"][sequence]].flatten(0, 1)[: lengths[sequence]]
        return tensor[sequence, : lengths[sequence]]
