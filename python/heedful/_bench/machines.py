"""Time, memory and the limits of the hardware, on a GPU and on the CPU. Times are in seconds."""

import collections
import ctypes
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import torch

from heedful import _abi
from heedful._bench.workloads import DTYPES, Workload

Step: TypeAlias = Callable[[], Any]
Limits: TypeAlias = tuple[float, float]  # FLOP/s and bytes/s

# A large bf16 matrix product in FLOP/s, and a copy in bytes/s, as recorded beside the peers' times.
_RECORDED_LIMITS = {"H100": (790e12, 3.0e12), "H200": (790e12, 4.3e12)}


class Gpu:
    def __init__(self, repeats: int | None) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.repeats = repeats or 15
        self.memory: int = torch.cuda.get_device_properties(self.device).total_memory
        name = torch.cuda.get_device_name()
        self.description = f"{name}, cuDNN {torch.backends.cudnn.version()}"
        # The PCIe and NVL cards of these names are slower than those that were recorded.
        self.card = next((card for card in _RECORDED_LIMITS if card in name.split()), None)
        if {"PCIe", "NVL"} & set(name.split()):
            self.card = None
        self._flush = torch.empty(128 << 20, dtype=torch.uint8, device=self.device)
        self._limits = _RECORDED_LIMITS[self.card] if self.card else self._measure_limits()

    def _measure_limits(self) -> tuple[float, float]:
        matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=self.device)
        product, copy = self.times([lambda: matrix @ matrix, matrix.clone])
        return 2 * 8192**3 / product, 2 * matrix.nbytes / copy

    def limits(self, workload: Workload) -> tuple[float, float]:
        """FLOP/s and bytes/s. Exact fp32 takes three TF32 products at half the rate. fp8 has twice it."""
        flops, bandwidth = self._limits
        flops *= 2 if workload.has("fp8") else 1
        return flops / 6 if workload.dtype == "fp32" else flops, bandwidth

    def _time(self, step: Step) -> float:
        step()
        torch.cuda.synchronize()
        time.sleep(0.05)  # so that each starts at full clocks, whatever ran before
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(self.repeats)]
        for start, end in events:
            self._flush.zero_()
            torch.cuda._sleep(1_500_000)  # the host queues the whole call meanwhile
            start.record()
            step()
            end.record()
        torch.cuda.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in events)) / 1e3

    def times(self, steps: Sequence[Step]) -> list[float]:
        """The median time of each on the device, with a cold L2."""
        return [self._time(step) for step in steps]

    def times_and_limits(self, steps: Sequence[Step], workload: Workload) -> tuple[list[float], Limits]:
        return self.times(steps), self.limits(workload)

    def kernel_times(self, step: Step) -> dict[str, float]:
        calls = 3
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(calls):
                step()
            torch.cuda.synchronize()
        times: dict[str, float] = collections.defaultdict(float)
        for event in profile.events() or ():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                times[event.name] += event.time_range.elapsed_us() / calls / 1e6
        return times


class Cpu:
    card = None

    def __init__(self, repeats: int | None) -> None:
        self.device = torch.device("cpu")
        self.repeats = repeats or 5
        self.memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._threads = torch.get_num_threads()
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(
            (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "CPU"
        )
        self.description = f"{name}, {self._threads} thread{'s' * (self._threads > 1)}"
        self._pool = ThreadPoolExecutor(self._threads)
        self._loops = ctypes.CDLL(str(Path(__file__).parents[1] / "_core_limits.so"))
        self._loops.multiply_in_registers.restype = ctypes.c_double

    def _on_each_thread(self, work: Callable[[int], float]) -> float:
        """`work` returns how much it did."""
        return work(0) if self._threads == 1 else sum(self._pool.map(work, range(self._threads)))

    def _read_rate(self, size: int) -> float:
        parts = torch.ones(self._threads, size // self._threads + 64, dtype=torch.uint8)
        size = parts.shape[1]
        passes = min(1000, 1 + (128 << 20) // size)

        def read(thread: int) -> float:
            address = parts[thread].data_ptr()
            for _ in range(passes):
                self._loops.read_in_order(ctypes.c_void_p(address), ctypes.c_size_t(size))
            return size * passes

        rates = []
        for _ in range(7):
            start = time.perf_counter()
            rates.append(self._on_each_thread(read) / (time.perf_counter() - start))
        return max(rates)

    def times_and_limits(self, steps: Sequence[Step], workload: Workload) -> tuple[list[float], Limits]:
        """The limits are FLOP/s in registers, and bytes/s of a read as large as the forward pass's.

        The loop in registers takes turns with the steps, since a shared core's speed changes from one moment
        to the next.
        """
        dtype, rounds = _abi.DTYPES[DTYPES[workload.dtype]], ctypes.c_int64(1 << 21)

        def multiply() -> float:
            return self._on_each_thread(lambda _: self._loops.multiply_in_registers(dtype, rounds))

        flop = multiply()
        *times, seconds = self.times([*steps, multiply])
        return times, (flop / seconds, self._read_rate(workload.bytes[0]))

    def times(self, steps: Sequence[Step]) -> list[float]:
        """The median time of each. They take turns, so that other load on the machine hits all alike."""

        def seconds(step: Step) -> float:
            start = time.perf_counter()
            step()
            return time.perf_counter() - start

        samples: list[list[float]] = [[] for _ in steps]
        for _ in range(self.repeats):
            for times, step in zip(samples, steps, strict=True):
                if self._threads > 1:
                    time.sleep(
                        0.03
                    )  # the last step's pool spins for a while, on the cores that this one needs
                turn = [seconds(step)]
                while sum(turn) < 0.02:
                    turn.append(seconds(step))
                times += turn
        return [statistics.median(times) for times in samples]
