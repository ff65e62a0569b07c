"""The `flashpool` command."""

from __future__ import annotations

import argparse
import json
import pkgutil
import platform
import random
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from flashpool.bench import cases, report
from flashpool.bench.run import Settings, measure

QUICK_BYTES, FULL_BYTES = 4 << 20, 32 << 20  # of an input on a CPU


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    gpu = options.device == "cuda"
    if gpu and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    if options.json and (options.json.exists() or not options.json.parent.is_dir()):
        parser.error(f"--json {options.json}: must be a new file in an existing folder")
    try:
        peers = {name.rpartition(":")[2]: pkgutil.resolve_name(name) for name in options.peer}
    except (ImportError, AttributeError, ValueError) as error:
        parser.error(f"--peer {' '.join(options.peer)}: {error}")
    device = torch.empty(0, device=options.device).device
    dtype = getattr(torch, options.dtype or ("float16" if gpu else "float32"))
    try:
        chosen = _choose(options, dtype)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--workloads {options.workloads}: {error!r}")
    if not chosen:
        parser.error(f"--cases {' '.join(options.cases)}: matches no case's name or family")
    most_taps = 1e11 if gpu else 3e9 if options.full else 1e8
    settings = Settings(device, dtype, peers, most_taps, 0.05 if options.full else 0.02)
    records = _run(chosen, settings)
    machine = torch.cuda.get_device_name(device) if gpu else _processor()
    title = f"{machine}, {str(dtype).removeprefix('torch.')}, torch {torch.__version__}"
    if options.json:
        options.json.write_text(json.dumps({"setup": title, "records": records}, indent=1))
    rows = report.by_case(records, None if options.each else 1.05)
    if rows[1:]:
        _show("Each case" if options.each else "Where flashpool is slower", rows)
    _show(f"{title}: geometric means", report.by_family(records))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="flashpool")
    bench = parser.add_subparsers(dest="command", required=True).add_parser(
        "bench", help="check and time real models' pooling calls beside torch and the memory floor"
    )
    add = bench.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--dtype",
        choices=["float16", "bfloat16", "float32", "float64"],
        help="default: float16 on a GPU, else float32",
    )
    add("--cases", nargs="+", default=["*"], metavar="GLOB", help="names or families")
    add("--full", action="store_true", help="on a CPU, inputs of 32 MB or one sample, not 4 MB")
    add("--perturb", type=int, metavar="SEED", help="change every shape at random")
    add("--indices", action="store_true", help="only the max pools, returning their indices")
    add("--workloads", type=Path, metavar="FILE", help="your own cases, as JSON")
    add("--peer", nargs="+", default=[], metavar="MODULE:NAME", help="further peers to time")
    add("--each", action="store_true", help="list every case, not only the losses")
    add("--json", type=Path, metavar="FILE", help="write every time to this new file")
    return parser


def _choose(options: argparse.Namespace, dtype: torch.dtype) -> list[cases.Case]:
    chosen = []
    for case in cases.load(options.workloads and options.workloads.read_text()):
        if options.indices:
            if not case.op.endswith("max_pool"):
                continue
            case = replace(case, args={**case.args, "return_indices": True})
        if options.perturb is not None:
            case = case.perturbed(random.Random(f"{options.perturb} {case.name}"))
        if options.device == "cpu":
            # In float32's bytes, so that every dtype gets the same shapes.
            case = case.cut((FULL_BYTES if options.full else QUICK_BYTES) // 4, not options.full)
        case.pool.output_shape(case.shape, dtype)
        if any(fnmatch(name, glob) for glob in options.cases for name in (case.name, case.family)):
            chosen.append(case)
    return chosen


def _run(chosen: Sequence[cases.Case], settings: Settings) -> list[report.Record]:
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("compiling", total=len(chosen))
        if settings.device.type == "cuda" and len(chosen) > 8:
            from flashpool.bench.warm import compile_all, kernels_of

            compile_all(
                k for case in chosen for k in kernels_of(case, settings.dtype, settings.device)
            )
        records = []
        for done, case in enumerate(chosen):
            progress.update(task, description=f"{case.name:32}", completed=done, refresh=True)
            records.append(measure(case, settings))
    return records


def _processor() -> str:
    from flashpool.cpu.host import Host

    return f"{platform.machine()} {Host.detect().name}, {torch.get_num_threads()} threads"


def _show(title: str, rows: report.Rows) -> None:
    table = Table(title=title, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for number, header in enumerate(rows[0]):
        widest = max(len(word) for row in rows for word in row[number].split() or [""])
        if number:
            table.add_column(header, justify="right", min_width=widest)
        else:
            table.add_column(header, overflow="fold", min_width=min(widest, 13))
    for row in rows[1:]:
        table.add_row(*row)
    Console().print(table)
