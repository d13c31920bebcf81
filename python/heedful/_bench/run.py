"""`heedful bench`: checks and times each workload, and prints its rows as they come."""

import argparse
import contextlib
import functools
import math
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

import heedful
import heedful.torch
from heedful._bench import check, flags, peers, recorded, report
from heedful._bench.inputs import Inputs
from heedful._bench.machines import Cpu, Gpu, Step
from heedful._bench.memory import peak_bytes
from heedful._bench.prepare import prepare_all
from heedful._bench.report import Row
from heedful._bench.workloads import Workload

_WRONG = "WRONG"
_SKIPPED = "skipped"


@contextlib.contextmanager
def _noting_failure(row: Row) -> Iterator[None]:
    """One implementation's failure must not cost the others their figures."""
    try:
        yield
    except Exception as error:
        message = "; ".join(str(error).strip().splitlines())
        row.note = f"failed: {message}" if row.implementation == "heedful" else f"declined: {message[:90]}"


@contextlib.contextmanager
def _deterministic(wanted: bool) -> Iterator[None]:
    """PyTorch's kernels know only the global switch."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch._C._set_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def _check(row: Row, reference: check.Reference, call: peers.Call) -> None:
    errors = reference.errors(call, row.implementation not in peers.FORWARD_ONLY)
    row.error = max(errors.values(), key=lambda error: math.inf if math.isnan(error) else error)
    if not row.error <= check.limit(reference.inputs.workload):
        row.note = f"{_WRONG}: " + ", ".join(f"{name} {error:.1e}" for name, error in errors.items())


class _Contender:
    """One implementation on one workload."""

    def __init__(self, row: Row, inputs: Inputs, call: peers.Call, d_out: torch.Tensor) -> None:
        self.row = row
        self.passes: list[Step] = [call]
        self.whole: Step = call
        out = call()
        if (leaves := list(inputs.trained.values())) and row.implementation not in peers.FORWARD_ONLY:
            self.passes.append(lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True))
            self.whole = lambda: torch.autograd.grad(call(), leaves, d_out)
            self.passes[1]()


class _Benchmark:
    def __init__(self, arguments: argparse.Namespace, machine: Gpu | Cpu, drift: float | None) -> None:
        self.machine, self.backend, self.profile = machine, arguments.backend, arguments.profile
        self.quick = arguments.quick
        names = [] if self.quick and arguments.peers is None else arguments.peers
        self.peers = peers.chosen_peers(names, machine.device)
        self.records = recorded.records(machine.card)
        self.table = report.Table(with_records=bool(self.records))
        self.drift = drift  # this card's time over the recorded one's

    def _contenders(self, inputs: Inputs, rows: Sequence[Row]) -> list[_Contender]:
        reference = check.Reference(inputs)
        d_out = torch.randn_like(reference.d_out)
        ours: Callable[[Inputs], peers.Call] = functools.partial(peers.heedful_call, backend=self.backend)
        contenders = []
        for row, make in zip(rows, [ours, *self.peers.values()], strict=True):
            with _noting_failure(row):
                call = make(inputs)
                if make is ours:
                    _check(row, reference, peers.heedful_call(inputs, self.backend, check.SEED))
                elif "dropout" not in inputs.workload.extras:
                    _check(row, reference, call)
                contenders.append(_Contender(row, inputs, call, d_out))
        return contenders

    def _measure(self, workload: Workload, rows: Sequence[Row]) -> list[str]:
        """Fills the rows, and returns the lines of the profile."""
        if (needed := workload.input_bytes()) > self.machine.memory:
            raise ValueError(
                f"its inputs take {needed / 2**30:.3g} GiB, but there are {self.machine.memory / 2**30:.3g}"
            )
        inputs = Inputs(workload, self.machine.device)
        chosen = heedful.torch.explain(**peers.heedful_arguments(inputs, self.backend))
        rows[0].backend = chosen.backend or ""
        if chosen.backend is None and workload.has("lists"):  # not every back end takes them
            reasons = "; ".join(f"{name}: {reason}" for name, reason in chosen.declined.items())
            rows[0].note = f"{_SKIPPED}: {reasons}"
            return []
        contenders = self._contenders(inputs, rows)
        steps = [step for contender in contenders for step in contender.passes]
        measured, (peak, bandwidth) = self.machine.times_and_limits(steps, workload)
        if contenders and contenders[0].row is rows[0]:
            rows[0].limit_tflops, rows[0].limit_gb_per_s = peak / 1e12, bandwidth / 1e9
        times = iter(measured)
        lines = []
        for contender in contenders:
            row = contender.row
            for name, step, flops in zip(
                ("forward", "backward"), contender.passes, workload.flops, strict=False
            ):
                seconds = next(times)
                setattr(row, f"{name}_us", seconds * 1e6)
                setattr(row, f"{name}_tflops", flops / seconds / 1e12)
                if self.profile and isinstance(self.machine, Gpu):
                    for kernel, seconds in self.machine.kernel_times(step).items():
                        lines.append(
                            f"    {row.implementation:10}{name:9}{seconds * 1e6:9.1f} us  {kernel[:90]}"
                        )
            if not self.quick and row.implementation not in peers.FORWARD_ONLY:  # its memory is not PyTorch's
                row.peak_mib = peak_bytes(contender.whole, self.machine.device) / 2**20
        return lines

    def _compare(self, workload: Workload, ours: Row, others: Sequence[Row]) -> None:
        timed = [row for row in others if row.total_us]
        for row in timed:
            if self.machine.card and (row.workload, row.implementation) == recorded.CALIBRATION:
                self.drift = row.total_us / recorded.calibration_us(self.machine.card)
        if not (ours.total_us and ours.limit_tflops and ours.limit_gb_per_s):
            return
        floor = max(
            sum(workload.flops) / ours.limit_tflops / 1e12, sum(workload.bytes) / ours.limit_gb_per_s / 1e9
        )
        ours.speed_vs_floor = floor * 1e6 / ours.total_us
        if whole := [row for row in timed if row.has_passes_of(ours)]:
            best = min(whole, key=lambda row: row.total_us)
            ours.best_peer, ours.speed_vs_peer = best.implementation, best.total_us / ours.total_us
        for name in ("forward", "backward"):
            if times := [us for row in timed if (us := getattr(row, f"{name}_us"))]:
                setattr(ours, f"{name}_speed_vs_peer", min(times) / getattr(ours, f"{name}_us"))
        if record := self.records.get(workload.name):
            ours.recorded_peer = record.best_peer
            ours.speed_vs_recorded_peer = record.best_peer_us * self.scale / ours.total_us

    @property
    def scale(self) -> float:
        """What recorded times are multiplied by."""
        return self.drift if self.drift and abs(self.drift - 1) > 0.05 else 1.0

    def run(self, workload: Workload) -> list[Row]:
        rows = [
            Row(workload.name, name, group=workload.group, shape=workload.summary())
            for name in ("heedful", *self.peers)
        ]
        ours, profile = rows[0], []
        with _noting_failure(ours), _deterministic("deterministic" in workload.extras):
            profile = self._measure(workload, rows)
            self._compare(workload, ours, rows[1:])
        if isinstance(self.machine, Cpu) and ours.limit_tflops:
            profile.append(f"  limits: {ours.limit_tflops:.3g} TF/s, {ours.limit_gb_per_s:.3g} GB/s")
        print(*map(self.table.line, rows), *profile, sep="\n", flush=True)
        return rows

    def remarks(self) -> list[str]:
        lines = ["Speeds are the other's time over heedful's: above 1, heedful is faster."]
        if self.records and self.drift:
            lines.append(
                f"cuDNN took {self.drift:.3f} of its recorded time; records are scaled by {self.scale:.3f}."
            )
        elif self.records:
            lines.append(
                "Recorded times are from another run, unscaled: add llama3-8k and cudnn to calibrate."
            )
        return lines


def _machine(arguments: argparse.Namespace) -> Gpu | Cpu:
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    repeats = arguments.repeats or (5 if arguments.quick else None)
    if arguments.device == "cpu" or (arguments.device is None and not torch.cuda.is_available()):
        if arguments.profile:
            raise ValueError("--profile shows GPU kernels, but this run is on the CPU")
        return Cpu(repeats)
    if not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch finds no GPU")
    return Gpu(repeats)


def _gpu_is_lost(machine: Gpu | Cpu) -> bool:
    """After a fault in a kernel, CUDA refuses everything for the rest of the process."""
    if isinstance(machine, Gpu):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return True
    return False


def _run_from(
    first: int, arguments: argparse.Namespace, rows: list[Row], drift: float | None = None
) -> tuple[list[Row], str]:
    """Runs the workloads from number `first` on. Returns `rows` with theirs, and the run's title."""
    start = time.perf_counter()
    warnings.filterwarnings("ignore", module="torch|heedful._bench")  # each declining peer warns at length
    machine = _machine(arguments)
    workloads = flags.chosen_workloads(arguments, machine.device.type)
    benchmark = _Benchmark(arguments, machine, drift)
    title = f"heedful {heedful.__version__}, PyTorch {torch.__version__}, {machine.description}"
    print(title, flush=True)
    if isinstance(machine, Gpu):
        print("compiling kernels", end="", flush=True)
        prepare_all(workloads[first:], machine.device.index, arguments.backend)  # failures show in their rows
        print(f": {time.perf_counter() - start:.1f} s")
    print(benchmark.table.heading())
    for number, workload in enumerate(workloads[first:], first + 1):
        shape = "" if workload.name == workload.summary() else f": {workload.summary()}"
        print(f"[{number}/{len(workloads)}] {workload.name}{shape}", flush=True)
        rows += benchmark.run(workload)
        if arguments.csv:
            report.write_csv(rows, arguments.csv)
        if number < len(workloads) and _gpu_is_lost(machine):
            print("A kernel faulted; going on in a new process.", flush=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return pool.submit(_run_from, number, arguments, rows, benchmark.drift).result()
    print("", *benchmark.remarks(), *report.summary(rows), sep="\n", flush=True)
    return rows, title


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if heedful failed or was wrong on any workload."""
    start = time.perf_counter()
    rows, title = _run_from(0, arguments, [])
    print(f"{time.perf_counter() - start:.0f} s")
    if arguments.plot:
        report.plot(rows, title, arguments.plot)
    noted = [row for row in rows if row.implementation == "heedful" and row.note]
    if failed := [row.workload for row in noted if not row.note.startswith(_SKIPPED)]:
        print(f"heedful failed or was wrong on: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
