"""Runs a test file's checks on a group of gloo processes. That file, run as a script, calls start()."""

import datetime
import sys

import torch.distributed as dist


def assert_ranks_pass(run_python, script, folder, ranks, device="cpu"):
    output = run_python(script, device, ranks, folder / "store", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    assert output.count("checked") == ranks


def _run_rank(rank, check, device, ranks, store):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, rank=rank, world_size=ranks)
    check(device, ranks)
    dist.barrier()
    dist.destroy_process_group()
    print("checked")


def start(check):
    """Calls check(device, ranks) on each rank."""
    import torch._dynamo  # once, before the ranks are forked

    device, ranks, store = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    torch.multiprocessing.start_processes(
        _run_rank, (check, device, ranks, store), ranks, start_method="fork"
    )
