"""The `heedful` command and the demo."""

import csv
import dataclasses
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import heedful.torch
from heedful._bench import check, flags, peers, recorded, report, workloads
from heedful._bench.inputs import Inputs
from heedful._cli import _parser, _were_stored, main

SMALL = ["--length", "70", "--batch", "3", "--heads", "2", "--kv-heads", "1", "--dim", "64", "--repeats", "1"]


def bench(tmp_path, *flags, status=0):
    assert main(["bench", *SMALL, *flags, "--csv", str(tmp_path / "rows.csv")]) == status
    with (tmp_path / "rows.csv").open() as file:
        return list(csv.DictReader(file))


def shrunk(w):
    """A standard workload with its kind of inputs, at a size for the CPU."""
    keys = 160
    group = min(w.heads_q // w.heads_kv, 2)
    return dataclasses.replace(
        w,
        batch=min(w.batch, 4),
        heads_q=min(w.heads_kv, 2) * group,
        heads_kv=min(w.heads_kv, 2),
        len_q=keys if w.len_q == w.len_kv else min(w.len_q, 40),
        len_kv=keys,
        shortest=min(w.shortest, 40),
        window=w.window and 50,
        blocks=w.blocks and workloads.Blocks(min(w.blocks.rows, 16), min(w.blocks.keys, 16), 3),
        prefix=w.prefix and 50,
        grid={0: (), 2: ((10, 2), (16, 3)), 3: ((4, 1), (5, 1), (8, 2))}[len(w.grid)],
        last=tuple((30, 90 + i) for i in range(len(w.last))),
    )


@pytest.mark.parametrize("workload", workloads.standard("cuda"), ids=lambda w: w.name)
def test_each_standard_workload_is_checked_and_its_work_is_counted(workload):
    workload = shrunk(workload)
    inputs = Inputs(workload, torch.device("cpu"))
    errors = check.Reference(inputs).errors(peers.heedful_call(inputs, None, check.SEED))
    assert all(0 < error < check.limit(workload) for error in errors.values()), errors
    options = peers.heedful_arguments(inputs, None) | {"dropout": 0.0}
    del options["v"]
    options |= {name: options[name].to(inputs.out_dtype) for name in "qk"}
    pairs = heedful.torch.scores(**options, out_dtype=torch.float32).count_nonzero()
    assert workload.flops[0] == 2 * (workload.dim + workload.dim_v) * pairs


def test_workloads_are_chosen_by_group_drawn_from_a_seed_and_scaled():
    def chosen(words):
        return flags.chosen_workloads(_parser().parse_args(["bench", *words.split()]), "cuda")

    assert [w.name for w in chosen("wide")][:2] == ["d512-4k", "mla-decode-h16"]
    assert chosen("--random 9 --seed 3")[:5] == chosen("--random 5 --seed 3")
    assert len({w.summary() for w in chosen("--random 5 --seed 3") + chosen("--random 5")}) == 10
    plain, scaled = (Inputs(w, torch.device("cpu")) for w in chosen("--length 8 --q-scale 1,4"))
    assert torch.equal(scaled.q, 4 * plain.q) and torch.equal(scaled.k, plain.k)


def test_the_best_recorded_peer_is_the_fastest():
    assert recorded.records("H100")["llama3-8k"] == ("fa3", pytest.approx(1512.2 + 4692))


def test_bench_beside_peers(device, tmp_path):
    ours, *others = bench(tmp_path, "--device", device.type, "--causal")
    best = min(float(row["forward_us"]) + float(row["backward_us"]) for row in others if row["forward_us"])
    total = float(ours["forward_us"]) + float(ours["backward_us"])
    assert float(ours["speed_vs_peer"]) == pytest.approx(best / total, rel=1e-3)
    assert min(float(ours[name]) for name in ("peak_mib", "error", "speed_vs_floor")) > 0
    assert not any("WRONG" in row["note"] for row in others)


@pytest.mark.parametrize(
    "flags", ["--causal", "--length 1 --kv-length 50", "--kv-heads 2 --lengths padded:5 --extra bias"]
)
def test_onnx_runtime_is_a_peer_of_the_forward_pass_alone(tmp_path, flags):
    pytest.importorskip("onnxruntime")
    ours, onnx = bench(tmp_path, "--device", "cpu", "--dtype", "fp32", "--peers", "onnx", *flags.split())
    assert 0 < float(onnx["error"]) < 1e-5
    speed = float(onnx["forward_us"]) / float(ours["forward_us"])
    assert float(ours["forward_speed_vs_peer"]) == pytest.approx(speed, rel=1e-3)
    assert not onnx["backward_us"] and bool(ours["speed_vs_peer"]) != bool(ours["backward_us"])


@pytest.mark.parametrize(
    "flags",
    [
        "--lengths padded:5 --extra bias,mask,softcap,dropout",
        "--lengths packed:5 --window 9 --extra alibi,sinks,deterministic --dtype fp32",
        "--kv-length 100 --lengths padded:5 --page-size 16 --causal",
        "--kv-length 100 --lengths packed:5 --page-size 16 --causal --value-dim 32 --quick --q-scale 3",
        "--lengths padded:5 --window 9 --extra functions,alibi,softcap,table",
        "--blocks 8,8,2 --causal --extra latent --value-dim 32",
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
        ("--seed 1", "needs --random"),
        ("--length 64 --extra lists", "needs --blocks"),
        ("--length 64 --blocks 16,16,5", "there are 4"),
        ("--length 64 --extra bias,additive-inf", "only one of"),
        ("--length 64 --batch 2000000000 --lengths packed:1", "must be at most"),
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


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"HEEDFUL_CACHE_MB": "0"}, "HEEDFUL_CACHE_MB is 0"),
        ({"HEEDFUL_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": ""}, "HOME is set"),
        ({"HEEDFUL_CACHE_DIR": os.devnull}, "Not a directory"),
    ],
)
def test_warmup_fails_if_it_can_store_nothing(run_python, variables, reason):
    printed = run_python("-m", "heedful", "warmup", "--arch", 90, status=1, **variables)
    assert reason in printed and "prepared" not in printed


def test_warmup_notices_kernels_that_the_cache_lacks():
    kernels = "2 compiled, 1 read from the cache"
    assert _were_stored("/cache, 3 kernels, 1 of 1 MB", kernels)
    assert _were_stored("/cache, 3 kernels, 1 of 1 MB, read-only", "0 compiled, 3 read from the cache")
    for state in ("2 kernels, 1 of 1 MB", "9 kernels, 1 of 1 MB, read-only", "not created yet"):
        assert not _were_stored(f"/cache, {state}", kernels)


def test_ctrl_c_stops_warmup_before_its_next_kernel(tmp_path):
    variables = {
        "PYTHONPATH": str(Path(heedful.__file__).parents[1]),
        "HEEDFUL_CACHE_DIR": str(tmp_path),
        "HEEDFUL_LOG": "1",
    }
    with subprocess.Popen(
        [sys.executable, "-m", "heedful", "warmup", "--arch", "90", "--jobs", "1", "decode-b1-1k", "dense"],
        env=os.environ | variables,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as warmup:
        assert any("compiled " in line for line in warmup.stderr)
        warmup.send_signal(signal.SIGINT)
        assert warmup.stderr.read().count("compiled ") <= 1
    assert warmup.returncode == 130


@pytest.mark.parametrize("command", ["warmup", "bench"])
def test_absurd_sizes_are_refused(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        main([command, "--length", "64", "--batch", "3000000000", "--lengths", "packed:1"])
    assert "below 2**31" in capsys.readouterr().err


def test_bench_allocates_nothing_that_cannot_fit(tmp_path):
    (row,) = bench(tmp_path, "--device", "cpu", "--quick", "--length", "2000000000", status=1)
    assert "its inputs take" in row["note"]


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


def test_numbers_too_wide_for_their_columns_stay_apart():
    row = report.Row("slow", "torch", forward_us=541573.8, backward_us=15359753.3, speed_vs_peer=107.89)
    assert report.Table(with_records=False).line(row).split() == ["torch", "541573.8", "15359753.3", "107.89"]
