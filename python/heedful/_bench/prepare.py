"""Compiles the GPU kernels of workloads in parallel. It needs no framework and allocates no array."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from heedful import _abi
from heedful._bench.workloads import Workload
from heedful._options import DIFFERENTIABLE, read_options


def _prepare(workload: Workload, device: int, backend: str | None) -> None:
    arrays = workload.arrays() | ({"seed": ((), "int64")} if "dropout" in workload.extras else {})
    layouts = {
        name: _abi.compact(shape, _abi.DTYPES[dtype], device) for name, (shape, dtype) in arrays.items()
    }
    trained = [name for name in DIFFERENTIABLE if workload.train and name in layouts]
    q, k, v = (layouts.pop(name) for name in "qkv")
    problem = read_options(tuple, q, k, v, {"backend": backend, **layouts, **workload.options()})
    _abi.prepare(*problem, _abi.already_described, trained)


def prepare_all(
    workloads: Sequence[Workload], device: int, backend: str | None, jobs: int | None = None
) -> dict[str, Exception]:
    """Returns the errors, by workload."""
    with ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0))) as pool:
        futures = {w.name: pool.submit(_prepare, w, device, backend) for w in workloads}
    errors = {name: future.exception() for name, future in futures.items()}
    return {name: error for name, error in errors.items() if isinstance(error, Exception)}
