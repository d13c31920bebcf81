"""The layers of docs/architecture.md: what each folder may include or import."""

import ast
import re
from fnmatch import fnmatch

import pytest
from pages import ROOT

CORE = ["include/heedful", "src/core"]
SHARED_KERNELS = [*CORE, "src/cuda/kernels"]
SHARED_KERNELS += [f"src/cuda/kernels/{x}" for x in ("ptx", "schedule", "scores", "sparse", "support")]
GPU_RUNTIME = [*CORE, "src/cuda", "src/cuda/kernels"]
SHARED_PASSES = [*SHARED_KERNELS, "src/cuda", "src/cuda/support"]
# Beside its own files, a folder may include those that lie directly in these. The first match counts.
MAY_INCLUDE = {
    "include/heedful": [],
    "bindings*": ["include/heedful", "bindings"],
    "src/core": ["include/heedful"],
    "src/cpu*": [*CORE, "src/cpu", "src/cpu/functions", "src/cpu/isa/vectors.h"],
    "src/cuda": GPU_RUNTIME,
    "src/cuda/support": SHARED_PASSES,
    "src/cuda/decode": [*SHARED_PASSES, "src/cuda/kernels/decode", "src/cuda/portable/tiling.h"],
    "src/cuda/hopper": [
        *SHARED_PASSES,
        "src/cuda/decode",
        "src/cuda/kernels/hopper",
        "src/cuda/kernels/hopper/fp32",
        "src/cuda/kernels/hopper/query_lists",
        "src/cuda/portable/passes.h",
    ],
    "src/cuda/portable": [*SHARED_PASSES, "src/cuda/decode", "src/cuda/kernels/portable"],
    "src/cudnn": [*SHARED_PASSES, "src/cuda/kernels/cudnn"],
    "src/cuda/kernels": CORE,
    "src/cuda/kernels/ptx": [*CORE, "src/cuda/kernels"],
    "src/cuda/kernels/decode": [*SHARED_KERNELS, "src/cuda/kernels/portable"],
    "src/cuda/kernels/hopper/*": [*SHARED_KERNELS, "src/cuda/kernels/hopper"],
    "src/cuda/kernels/*": SHARED_KERNELS,
}

FRAMEWORKS = {"jax", "paddle", "torch"}
# The package's other parts stand on no framework.
STANDS_ON = {
    **{framework: framework for framework in FRAMEWORKS},
    **dict.fromkeys(["_bench", "diffusers", "flash_attn", "torchtitan", "transformers"], "torch"),
    "maxtext": "jax",
}


def files_in(*folders, suffixes):
    found = [p for folder in folders for p in sorted((ROOT / folder).rglob("*")) if p.suffix in suffixes]
    assert found
    return [path.relative_to(ROOT) for path in found]


def included_by(path):
    for name in re.findall(r'^#\s*include ["<](.+)[">]', (ROOT / path).read_text(), re.MULTILINE):
        places = ((ROOT / base / name).resolve() for base in (path.parent, "include", "src", "bindings"))
        if found := next((place for place in places if place.is_file()), None):
            yield found.relative_to(ROOT)


def imported_by(path):
    """The first two words of each absolute import."""
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".")[:2] for alias in node.names)


def test_includes_point_down():
    faults = []
    for path in files_in("bindings", "include", "src", suffixes={".cpp", ".cuh", ".h", ".hpp"}):
        allowed = next((x for pattern, x in MAY_INCLUDE.items() if fnmatch(path.parent, pattern)), None)
        if allowed is None:
            pytest.fail(f"{path.parent} has no place in the layers")
        for header in included_by(path):
            if {str(header), str(header.parent)}.isdisjoint([*allowed, str(path.parent)]):
                faults.append(f"{path} includes {header}")
    assert not faults, "\n".join(faults)


def test_a_front_end_imports_only_its_own_framework():
    faults = []
    for path in files_in("python/heedful", suffixes={".py"}):
        part = path.parts[2].removesuffix(".py")
        allowed = {part, STANDS_ON.get(part), "_bench" if part == "_cli" else None}
        for first, *rest in imported_by(path):
            name = rest[0] if first == "heedful" and rest else first
            if name in STANDS_ON and name not in allowed:
                faults.append(f"{path} imports {name}")
    assert not faults, "\n".join(faults)
