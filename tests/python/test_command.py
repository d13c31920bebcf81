"""The `heedful` command and the demo."""

import csv
import re

import pytest
import torch

import heedful.torch
from heedful._bench import workloads
from heedful._cli import main

SMALL = ["--length", "70", "--batch", "3", "--heads", "2", "--kv-heads", "1", "--dim", "64", "--repeats", "1"]


def bench(tmp_path, *flags, status=0):
    assert main(["bench", *SMALL, *flags, "--csv", str(tmp_path / "rows.csv")]) == status
    with (tmp_path / "rows.csv").open() as file:
        return list(csv.DictReader(file))


def test_work_and_traffic_give_the_recorded_floors():
    floors = {
        r["name"]: float(r["floor_us"])
        for r in workloads.read_table("gpu-targets.csv")
        if r["card"] == "H100"
    }
    for workload in workloads.standard("cuda"):
        flops = 790e12 / (6 if workload.dtype == "fp32" else 1)
        floor = max(sum(workload.flops) / flops, sum(workload.bytes) / 3e12)
        assert floor * 1e6 == pytest.approx(floors.pop(workload.name), abs=0.06)
    assert not floors


def test_bench_beside_peers(device, tmp_path):
    ours, *others = bench(tmp_path, "--device", device.type, "--causal")
    best = min(float(row["forward_us"]) + float(row["backward_us"]) for row in others if row["forward_us"])
    total = float(ours["forward_us"]) + float(ours["backward_us"])
    assert float(ours["speed_vs_peer"]) == pytest.approx(best / total, rel=1e-3)
    assert min(float(ours[name]) for name in ("peak_mib", "error", "speed_vs_floor")) > 0
    assert not any("WRONG" in row["note"] for row in others)


@pytest.mark.parametrize(
    "flags",
    [
        "--lengths padded:5 --extra bias,mask,softcap,dropout",
        "--lengths packed:5 --window 9 --extra alibi,sinks,deterministic --dtype fp32",
        "--kv-length 100 --lengths padded:5 --page-size 16 --causal",
    ],
)
def test_bench_checks_every_option(tmp_path, flags):
    (row,) = bench(tmp_path, "--device", "cpu", "--peers", "none", *flags.split())
    assert float(row["error"]) > 0


@pytest.mark.parametrize("wrong", ["out", "d_k"])
def test_bench_reports_a_wrong_result_and_goes_on(tmp_path, monkeypatch, wrong):
    right = heedful.torch.attention

    def faulty(q, k, v, **options):
        if q.shape[-1] == 8:
            raise RuntimeError("a fault")
        out = right(q, 1.05 * k - 0.05 * k.detach() if wrong == "d_k" else k, v, **options)
        return out + 0.02 * (wrong == "out")

    monkeypatch.setattr(heedful.torch, "attention", faulty)
    failed, checked = bench(tmp_path, "--device", "cpu", "--peers", "none", "--dim", "8,16", status=1)
    assert failed["note"] == "failed: a fault"
    errors = dict(re.findall(r"(\w+) ([\d.e+-]+)", checked["note"].removeprefix("WRONG:")))
    assert max(errors, key=lambda name: float(errors[name])) == wrong


def test_bench_plots(tmp_path):
    pytest.importorskip("matplotlib")
    bench(tmp_path, "--device", "cpu", "--plot", str(tmp_path / "speeds.svg"))
    assert "heedful" in (tmp_path / "speeds.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("lama", "no cpu workload is called 'lama'"),
        ("--dim 64", "needs --length"),
        ("--peers fa9", "'fa9' is no peer"),
        ("--csv no/such/folder.csv", "cannot write"),
        ("--profile", "GPU kernels"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert main(["bench", "--device", "cpu", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_info_and_list(capsys):
    assert main(["info"]) == main(["bench", "--list"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in (str(heedful.library_path()), "kernel cache", "llama3-8k"))


def test_warmup_fills_the_cache_with_no_gpu(run_python, tmp_path):
    flags = "-m heedful warmup --arch 90 --length 1 --kv-length 512 --dim 64 --infer"
    first, second = (run_python(*flags.split(), HEEDFUL_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2))
    compiled = re.search(r"([1-9]\d*) compiled, 0 read", first)
    assert compiled, first
    assert f"0 compiled, {compiled[1]} read" in second


def test_what_warmup_compiled_serves_training(cuda, run_python, tmp_path):
    cache = {"HEEDFUL_CACHE_DIR": str(tmp_path / "cache")}
    arch = "{}{}".format(*torch.cuda.get_device_capability())
    run_python("-m", "heedful", "warmup", "--arch", arch, "--length", 1024, "--causal", **cache)
    script = """
import torch, heedful.torch, heedful._cli
q, k, v = (torch.randn(1, 1024, 8, 128, device="cuda", requires_grad=True).bfloat16() for _ in "qkv")
heedful.torch.attention(q, k, v, causal=True).backward(q.detach())
heedful._cli.main(["info"])
"""
    assert ": 0 compiled" in run_python("-c", script, **cache)


def test_the_demo_learns_as_pytorch_does(device, run_python, repository):
    printed = run_python(repository / "examples/train.py", "--seconds", 0, "--device", device.type)
    rows = [
        [float(word) for word in line.split()] for line in printed.splitlines() if re.match(r" +\d+ ", line)
    ]
    assert len(rows) == 10
    assert rows[-1][1] < rows[0][1] - 0.5
    assert all(ours == pytest.approx(theirs, abs=0.02) for _, ours, _, theirs, _ in rows)
