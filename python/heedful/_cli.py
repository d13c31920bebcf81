"""The `heedful` command."""

import argparse
import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import heedful
from heedful._bench import flags, workloads


def _info(arguments: argparse.Namespace) -> int:
    from heedful import _native

    print(_native.info().rstrip())
    print(f"library: {heedful.library_path()}\nheaders: {heedful.include_dir()}")
    return 0


def _warmup(arguments: argparse.Namespace) -> int:
    chosen = flags.chosen_workloads(arguments, "cuda")
    if arguments.arch:
        os.environ["HEEDFUL_OFFLINE_ARCH"] = arguments.arch.removeprefix("sm_").removesuffix("a")
    from heedful import _native
    from heedful._bench.prepare import prepare_all

    start = time.perf_counter()
    failures = prepare_all(chosen, 0, arguments.backend, arguments.jobs)
    for name, error in failures.items():
        print(f"{name}: {error}", file=sys.stderr)
    if failures and not arguments.arch:
        print("To compile with no GPU, name the architecture: --arch 90 for an H100.", file=sys.stderr)
    print(f"prepared {len(chosen) - len(failures)} of {len(chosen)} in {time.perf_counter() - start:.1f} s")
    print(*(line for line in _native.info().splitlines() if line.startswith("kernel")), sep="\n")
    return 1 if failures else 0


def _bench(arguments: argparse.Namespace) -> int:
    if arguments.list:
        for device in [arguments.device] if arguments.device else ["cuda", "cpu"]:
            print(*(f"{device:5}{w.name:19}{w.summary()}" for w in workloads.standard(device)), sep="\n")
        return 0
    for package in ("torch", "matplotlib") if arguments.plot else ("torch",):
        if importlib.util.find_spec(package) is None:
            raise ValueError(f"{package} is not installed; pip install 'heedful[bench]' brings it")
    for path in (arguments.csv, arguments.plot):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {arguments.plot}, but must end in .png, .svg or .pdf")
    from heedful._bench.run import run

    return run(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="heedful", description="Fused scaled-dot-product attention.")
    parser.add_argument("--version", action="version", version=f"heedful {heedful.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, dest="command")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    command("info", "Show the devices, libraries and kernel cache in use.").set_defaults(run=_info)

    warmup = command("warmup", "Compile GPU kernels into the cache ahead of time.")
    warmup.set_defaults(run=_warmup)
    warmup.add_argument("--arch", help="80, 86, 89, 90, 100 or 120: compile for it with no GPU or driver")
    warmup.add_argument("--jobs", type=flags.positive, help="threads (default: one for each core)")
    flags.add_workload_flags(warmup)

    bench = command("bench", "Check and time heedful beside its peers.")
    bench.set_defaults(run=_bench)
    bench.add_argument("--list", action="store_true", help="list the standard workloads")
    bench.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    bench.add_argument(
        "--peers",
        type=lambda text: [] if text == "none" else text.split(","),
        help="none, or some of cudnn,fa2,efficient,fa3,flex on a GPU, or torch on the CPU "
        "(default: all that import, except flex, which compiles for each workload)",
    )
    bench.add_argument("--threads", type=flags.positive, help="CPU threads (default: PyTorch's)")
    bench.add_argument(
        "--repeats", type=flags.positive, help="timed calls (default: 15 on a GPU, 5 on the CPU)"
    )
    bench.add_argument("--profile", action="store_true", help="show the time of each GPU kernel")
    bench.add_argument("--csv", type=Path, metavar="FILE", help="write the table")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw the speeds, as .png, .svg or .pdf")
    flags.add_workload_flags(bench)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except (ValueError, OSError) as error:
        print(f"heedful {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
