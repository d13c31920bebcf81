"""Runs clang-format and clang-tidy on the project's C, C++ and kernel sources."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUFFIXES = {".c", ".cpp", ".cuh", ".h", ".hpp"}
PTX = ROOT / "src/cuda/kernels/ptx"


def output_of(*command: str) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


def project_files(within: list[Path]) -> list[Path]:
    names = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", *map(str, within))
    paths = (ROOT / name for name in names.splitlines())
    return [path for path in paths if path.suffix in SUFFIXES and path.exists()]


def translation_units(build: Path) -> dict[Path, Path]:
    """For each source of the build, the file that is compiled: itself, or a unity file."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        included = re.findall(r'#include "(.+)"', unit.read_text()) if unit.parent.name == "Unity" else []
        units.update({Path(source).resolve(): unit for source in included or [unit]})
    return units


def cuda_toolkit() -> str | None:
    nvcc = shutil.which("nvcc")
    return os.environ.get("CUDA_HOME") or (nvcc and str(Path(nvcc).parent.parent))


def standalone_flags(path: Path) -> list[str] | None:
    """For kernels and examples, which the build does not compile. None if they need a missing toolkit."""
    flags = ["-std=c11" if path.suffix == ".c" else "-std=c++20", "-Wall", "-Wextra", "-Iinclude"]
    toolkit = cuda_toolkit()
    if path.suffix != ".cuh":
        if "#include <cuda" not in path.read_text():
            return flags
        return [*flags, f"-isystem{toolkit}/include"] if toolkit else None

    flags += ["-Wno-unused-const-variable", "-Wno-unused-function"]
    if path.parent != PTX:
        return ["-xc++-header", *flags, "-Itests/emulator/include", "-Isrc", "-Itests"]
    flags += [
        "-xcuda",
        f"--cuda-path={toolkit}",
        "--cuda-gpu-arch=sm_90a",
        "--cuda-device-only",
        "-nocudalib",
    ]
    return (
        [*flags, "-Isrc", "-Wno-unknown-cuda-version", "-Wno-pragma-once-outside-header"] if toolkit else None
    )


def tidy_commands(files: list[Path], build: Path) -> list[tuple[str, ...]]:
    """Other headers are checked through the sources that include them."""
    own_headers = f"^{re.escape(str(ROOT))}/(bindings|examples|include|src|tests)/|^(src|tests)/"
    tidy = (
        "clang-tidy",
        "--quiet",
        f"--config-file={ROOT / '.clang-tidy'}",
        f"--header-filter={own_headers}",
    )
    # OpenMP's and the sanitizers' headers come with the compiler, not with clang-tidy.
    compiler_headers = output_of("c++", "-print-file-name=include").strip()
    host = (
        "-p",
        str(build),
        f"--extra-arg=-idirafter{compiler_headers}",
        "--extra-arg=-Wno-unknown-warning-option",
    )
    units = translation_units(build)
    commands: list[tuple[str, ...]] = []
    for path in files:
        stands_alone = path.suffix == ".cuh" or path.is_relative_to(ROOT / "examples")
        if path in units:
            commands.append((*tidy, *host, str(units[path])))
        elif stands_alone and (flags := standalone_flags(path)):
            commands.append((*tidy, str(path), "--", *flags))
        elif path.suffix not in {".h", ".hpp"}:
            reason = "there is no CUDA toolkit" if stands_alone else "this build does not compile it"
            print(f"clang-tidy skips {path.relative_to(ROOT)}: {reason}")
    return list(dict.fromkeys(commands))


def complaints(command: tuple[str, ...]) -> list[str]:
    done = subprocess.run(command, cwd=ROOT, check=False, capture_output=True, text=True)
    if done.returncode == 0:
        return []
    return re.split(r"(?m)^(?=\S+:\d+:\d+: error:)", done.stdout or done.stderr or f"{command} failed\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a CMake build folder, configured with HEEDFUL_TESTS=ON")
    parser.add_argument("paths", type=Path, nargs="*", help="files or folders; the default is all")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_intermixed_args()

    files = project_files([path.resolve() for path in arguments.paths])
    if not files:
        parser.error("there is no C or C++ source in those paths")
    commands = [("clang-format", "--dry-run", "--Werror", *map(str, files))]
    commands += tidy_commands(files, arguments.build.resolve())
    seen = {""}  # a header's complaints come once for each source that includes it
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for found in pool.map(complaints, commands):
            print(*(text for text in found if text not in seen), sep="", end="", flush=True)
            seen.update(found)
    print(f"{len(seen) - 1} complaints in {len(files)} files")
    return 1 if len(seen) > 1 else 0


if __name__ == "__main__":
    sys.exit(main())
