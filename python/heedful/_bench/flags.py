"""Command-line flags that choose workloads."""

import argparse
import dataclasses
import fnmatch
import itertools
from collections.abc import Callable, Collection
from typing import Any

from heedful._bench.workloads import DTYPES, EXTRAS, Workload, standard

_SIZES = {
    "batch": "default 1",
    "heads": "query heads (default 8)",
    "kv_heads": "default: as many",
    "length": "queries in a sequence",
    "kv_length": "default: as many",
    "dim": "head size (default 128)",
    "value_dim": "default: the same",
    "window": "causal, over this many keys, the query's own included",
    "page_size": "a paged cache; implies --infer",
}
_LISTS = (*_SIZES, "dtype")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a positive integer")
    return int(text)


def _one_of(known: Collection[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in known:
            raise argparse.ArgumentTypeError(f"{text!r} must be one of {', '.join(known)}")
        return text

    return read


def _list_of(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [read(item.strip()) for item in text.split(",")]


def _lengths(text: str) -> tuple[str, int]:
    layout, _, shortest = text.partition(":")
    return _one_of(("padded", "packed"))(layout), positive(shortest)


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help="names or patterns (default: all)")
    parser.add_argument("--backend", help="force one of heedful's back ends")
    group = parser.add_argument_group(
        "shapes of your own", "These need --length. A size or dtype may be a list, as in --length 512,4096."
    )
    for name, text in _SIZES.items():
        group.add_argument("--" + name.replace("_", "-"), type=_list_of(positive), metavar="N", help=text)
    group.add_argument("--dtype", type=_list_of(_one_of(DTYPES)), help=f"{', '.join(DTYPES)} (default bf16)")
    group.add_argument("--causal", action="store_true")
    group.add_argument("--infer", action="store_true", help="the forward pass alone")
    group.add_argument("--lengths", type=_lengths, help="padded:N or packed:N: unequal, from N keys up")
    group.add_argument("--extra", type=_list_of(_one_of(EXTRAS)), help=f"any of {','.join(EXTRAS)}")


def _from_flags(given: argparse.Namespace) -> Workload:
    layout, shortest = given.lengths or ("", 0)
    heads, dim = given.heads or 8, given.dim or 128
    workload = Workload(
        name="",
        train=not (given.infer or given.page_size),
        dtype=given.dtype or "bf16",
        batch=given.batch or 1,
        heads_q=heads,
        heads_kv=given.kv_heads or heads,
        len_q=given.length,
        len_kv=given.kv_length or given.length,
        dim=dim,
        dim_v=given.value_dim or dim,
        causal=given.causal or given.window is not None,
        window=given.window,
        layout=layout,
        shortest=shortest,
        extras=tuple(given.extra or ()),
        page_size=given.page_size,
    )
    if shortest > workload.len_kv:
        raise ValueError(
            f"--lengths starts at {shortest}, but the longest sequence has {workload.len_kv} keys"
        )
    if "mask" in workload.extras and workload.len_q != workload.len_kv:
        raise ValueError("--extra mask needs as many keys as queries")
    if workload.page_size and layout == "packed":
        raise ValueError("--page-size goes with --lengths padded:N, not packed:N")
    return dataclasses.replace(workload, name=workload.summary())


def chosen_workloads(arguments: argparse.Namespace, device: str) -> list[Workload]:
    given = vars(arguments)
    known = standard(device)
    chosen = []
    for pattern in arguments.names:
        matches = [workload for workload in known if fnmatch.fnmatch(workload.name, pattern)]
        if not matches:
            names = ", ".join(workload.name for workload in known)
            raise ValueError(f"no {device} workload is called {pattern!r}; there are: {names}")
        chosen += matches
    if arguments.length:
        for values in itertools.product(*(given[name] or [None] for name in _LISTS)):
            chosen.append(_from_flags(argparse.Namespace(**given | dict(zip(_LISTS, values, strict=True)))))
    elif used := [name for name in (*_LISTS, "causal", "infer", "lengths", "extra") if given[name]]:
        raise ValueError(f"--{used[0].replace('_', '-')} describes a shape of your own, which needs --length")
    return list(dict.fromkeys(chosen)) or known
