"""An sdist, a wheel and a git URL install outside the checkout, and run."""

import os
import subprocess
import sys
import tarfile
import zipfile

import pytest

pytestmark = pytest.mark.slow

MAIN_JOB = """
import numpy as np, heedful.numpy
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 40, 2, 16))
out, vjp = heedful.numpy.attention_vjp(q, k, v, causal=True)
assert np.allclose(out[:, 0], v[:, 0]) and np.allclose(vjp(np.ones_like(out))[2].sum(), out.size)
assert (heedful.include_dir() / "heedful/heedful.h").is_file() and heedful.library_path().is_file()
print(heedful.__file__)
"""


def run(*command, cwd, **variables):
    kept = {
        name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "CUDA_", "LD_LIBRARY"))
    }
    done = subprocess.run(command, cwd=cwd, env=kept | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_installs_and_runs(folder, *what):
    run(sys.executable, "-m", "venv", "clean", cwd=folder)
    programs = folder / "clean/bin"
    run(programs / "pip", "install", *what, cwd=folder)
    assert str(folder) in run(programs / "python", "-c", MAIN_JOB, cwd=folder)
    assert "kernel cache" in run(programs / "heedful", "info", cwd=folder)


@pytest.fixture(scope="module")
def distributions(repository, tmp_path_factory):
    """The sdist, and the wheel that pip builds from it when asked to install it."""
    pytest.importorskip("build.env")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, repository, cwd=folder)
    (sdist,) = folder.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return sdist, wheel


def test_what_the_distributions_hold(distributions):
    sdist, wheel = distributions
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "/build/" in name or "/.venv" in name]
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {"heedful/py.typed", "heedful/_bench/data/gpu-workloads.csv"} <= set(names)
    assert all(name.startswith(("heedful/", "heedful-")) for name in names)
    assert sum(name.endswith("/LICENSE") or "libheedful.so" in name for name in names) == 2
    assert ("cp312-abi3" in wheel.name) == (sys.version_info >= (3, 12))


def test_the_wheel_installs(distributions, tmp_path):
    assert_installs_and_runs(tmp_path, distributions[1])


def test_the_wheel_trains_with_pytorch(distributions, repository, tmp_path):
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        "site",
        distributions[1],
        cwd=tmp_path,
    )
    demo = repository / "examples/train.py"
    assert "MiB" in run(
        sys.executable, demo, "--seconds", "0", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")
    )


def test_a_git_url_installs(repository, tmp_path):
    if not (repository / ".git").exists():
        pytest.skip("this is not a git checkout")
    # The cudnn back end is the only part of the build that looks for a CUDA toolkit.
    assert_installs_and_runs(tmp_path, f"git+file://{repository}", "-Ccmake.define.HEEDFUL_CUDNN=OFF")
