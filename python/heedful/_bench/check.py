"""Checks a result against the unfused formula in fp64, at a cost linear in the length.

The output is compared at sampled queries. Its gradient is zero at all the others, so the same few rows of the
formula give every gradient in full, the zeros of the other sequences included.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from heedful._bench.inputs import Inputs
from heedful._bench.workloads import DROPOUT, SOFTCAP
from heedful._options import Arrays, Settings
from heedful.torch import _operators

SEED = 1234
# Relative L2 errors. Rounding alone gives about a third of those of the 16-bit types.
LIMITS = {"bf16": 1e-2, "fp16": 2e-3, "fp32": 1e-5, "fp64": 1e-12}


def _sampled_rows(count: int, device: torch.device) -> Tensor:
    """One from each stretch of a sequence, at varying places, and the last."""
    stretch = max(64, count // 256) if count > 64 else 4
    rows = {
        min(start + (start // stretch * 29 + 17) % stretch, count - 1) for start in range(0, count, stretch)
    }
    return torch.tensor(sorted(rows | {count - 1}), device=device)


def _dropout_factors(sequence: int, rows: Tensor, heads: int, keys: int) -> Tensor:
    """(H, rows, S). The mask is the same on every back end, so the CPU's weights of equal scores show it."""
    arrays = Arrays(
        torch.zeros(1, heads, 1, dtype=torch.float64), torch.zeros(keys, 1, 1, dtype=torch.float64)
    )
    settings = [
        Settings(dropout=DROPOUT, seed=SEED, dropout_origin=(sequence, 0, i, 0)) for i in rows.tolist()
    ]
    return keys * torch.cat([_operators.scores(*arrays, *row, False) for row in settings], 1).to(rows.device)


def _formula(inputs: Inputs, sequence: int, rows: Tensor, exact: dict[str, Tensor]) -> Tensor:
    """`exact` holds one sequence: q and bias at `rows`, and k, v and sinks whole."""
    workload, q, k, v = inputs.workload, exact["q"], exact["k"], exact["v"]
    grouped = q.unflatten(1, (workload.heads_kv, -1))
    scores = torch.einsum("tkgd,skd->kgts", grouped, k).flatten(0, 1) / workload.dim**0.5
    ahead = torch.arange(len(k), device=q.device) - (rows + len(k) - workload.q_lengths[sequence])[:, None]
    if "softcap" in workload.extras:
        scores = SOFTCAP * torch.tanh(scores / SOFTCAP)
    if "bias" in exact:
        scores = scores + exact["bias"]
    if "alibi" in workload.extras:
        scores = scores - inputs.tensors["alibi"].double()[:, None, None] * ahead.abs()
    visible = ahead <= (0 if workload.causal else workload.len_q + workload.len_kv)
    if workload.window:
        visible &= ahead > -workload.window
    if "mask" in workload.extras:
        visible &= inputs.tensors["mask"][sequence, 0, rows, : len(k)]
    # The column of the sink also takes all the weight of a row that sees no key.
    sink = exact["sinks"] if "sinks" in exact else q.new_full((workload.heads_q,), -1e30)
    logits = torch.cat([scores.where(visible, -torch.inf), sink[:, None, None].expand(-1, len(rows), 1)], -1)
    weights = logits.softmax(-1)[..., :-1]
    if "dropout" in workload.extras:
        weights = weights * _dropout_factors(sequence, rows, workload.heads_q, len(k))
    return torch.einsum("kgts,skd->tkgd", weights.unflatten(0, (workload.heads_kv, -1)), v).flatten(1, 2)


class Reference:
    def __init__(self, inputs: Inputs) -> None:
        workload = inputs.workload
        self.inputs = inputs
        self.d_out = inputs.q.new_zeros((*inputs.q.shape[:-1], workload.dim_v))
        self.rows: dict[int, Tensor] = {}
        self.outs: list[Tensor] = []
        precision = torch.promote_types(inputs.q.dtype, torch.float32)
        self.gradients = {name: torch.zeros_like(x, dtype=precision) for name, x in inputs.trained.items()}
        longest = workload.kv_lengths.index(max(workload.kv_lengths))
        for sequence in sorted({0, longest, workload.batch - 1}):
            self._add(sequence)

    def _place(self, name: str, tensor: Tensor, sequence: int) -> tuple[Tensor, tuple[Tensor | slice, ...]]:
        """A view and an index that pick what the sampled rows of a sequence touch."""
        rows = self.rows[sequence]
        if name == "bias":
            return tensor[0], (slice(None), rows, slice(self.inputs.workload.kv_lengths[sequence]))
        view = tensor if name == "sinks" else self.inputs.rows(name, tensor, sequence)
        return view, (rows if name == "q" else slice(None),)

    def _add(self, sequence: int) -> None:
        inputs = self.inputs
        rows = self.rows[sequence] = _sampled_rows(inputs.workload.q_lengths[sequence], inputs.device)
        exact = {}
        for name in inputs.tensors.keys() & {"q", "k", "v", "bias", "sinks"}:
            view, index = self._place(name, inputs.tensors[name].detach(), sequence)
            exact[name] = view[index].double().requires_grad_(inputs.workload.train)
        out = _formula(inputs, sequence, rows, exact)
        self.outs.append(out.detach())
        if not inputs.workload.train:
            return
        d_out = torch.randn_like(out, dtype=self.d_out.dtype)
        inputs.rows("q", self.d_out, sequence)[rows] = d_out
        out.backward(d_out.double())
        for name, total in self.gradients.items():
            view, index = self._place(name, total, sequence)
            view[index] += exact[name].grad.to(total.dtype)  # type: ignore[union-attr]

    def errors(self, call: Callable[[], Tensor]) -> dict[str, float]:
        """The relative L2 error of the output and each gradient; NaN if any element is not finite."""

        def error(got: Tensor, exact: Tensor) -> float:
            return float((got - exact).norm() / (exact.norm() or 1.0))

        out = call()
        sampled = torch.cat([self.inputs.rows("q", out.detach(), s)[rows] for s, rows in self.rows.items()])
        errors = {"out": error(sampled, torch.cat(self.outs)) if out.isfinite().all() else torch.nan}
        if self.gradients:
            gradients = torch.autograd.grad(out, list(self.inputs.trained.values()), self.d_out)
            for (name, exact), got in zip(self.gradients.items(), gradients, strict=True):
                errors[f"d_{name}"] = error(got, exact)
        return errors
