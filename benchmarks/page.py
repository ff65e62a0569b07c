"""Writes docs/performance.md and its chart from benchmarks/results: `python -m benchmarks.page`."""

import json
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

from flashpool.bench import report
from flashpool.bench.run import OURS, PASSES

ROOT = Path(__file__).parent.parent


def load(name):
    return json.loads((ROOT / "benchmarks/results" / f"{name}.json").read_text())


def markdown(rows):
    lines = [rows[0], ["---"] + ["---:"] * (len(rows[0]) - 1), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def over_floor(records, name, who=OURS):
    timed = [record for record in records if who in record.get(name, {})]
    floor, theirs = (report.mean_ratio(timed, name, lambda t, w=w: t[w]) for w in ("floor", who))
    return theirs / floor if timed else None


def families(name):
    return markdown(report.by_family(load(name)["records"]))


def losses(name):
    rows = report.by_case(load(name)["records"], 1.0)
    return markdown(rows) if rows[1:] else "No case is slower than its best peer."


def variants(device, *names):
    """Time over floor, forward and in training, for several runs side by side."""
    runs = [dict(report.families(load(f"{device}/{name}")["records"])) for name in names]
    rows = [["family", *names]]
    for family in runs[0]:
        cells = (" / ".join(f"{over_floor(run[family], p):.2f}" for p in PASSES) for run in runs)
        rows.append([family, *cells])
    return markdown(rows)


def windows(name):
    records = load(name)["records"]
    others = [who for who in ("torch", "scipy", "opencv") if who in records[0]["forward"]]
    rows = [
        [
            "case",
            "forward, µs",
            "over floor",
            *(f"gain on {who}" for who in others),
            "training, µs",
            "over floor",
        ]
    ]
    for record in records:
        forward, training = (
            [f"{t[OURS]:.0f}", f"{t[OURS] / t['floor']:.1f}x"] for t in map(record.get, PASSES)
        )
        times = record["forward"]
        gains = [f"{times[who] / times[OURS]:.1f}x" if who in times else "" for who in others]
        rows.append([record["name"], *forward, *gains, *training])
    return markdown(rows)


def dtypes():
    """Time over float32's on the same shapes."""
    rows = [
        ["dtype", "inputs of 32 MB in", *(f"{p}, {s}" for p in PASSES for s in ("mean", "worst"))]
    ]
    for cut, records in load("cpu/dtypes").items():
        for dtype in ("float16", "bfloat16", "float64", "float64 floor"):
            rows.append([dtype, cut])
            base = "float32 floor" if "floor" in dtype else "float32"
            for name in PASSES:
                ratios = [r[name][dtype] / r[name][base] for r in records if name in r]
                rows[-1] += [f"{geometric_mean(ratios):.2f}x", f"{max(ratios):.2f}x"]
    return markdown(rows)


def summaries(*names):
    """The last row of each run's table of families."""
    tables = [report.by_family(load(f"cpu/{name}")["records"]) for name in names]
    rows = [[name, *table[-1][1:]] for name, table in zip(names, tables, strict=True)]
    return markdown([["run", *tables[0][0][1:]], *rows])


def unpooling():
    rows = [["case", "layout", "GPU", "CPU"]]
    for pair in zip(
        *(load(f"{device}/unpool")["records"] for device in ("gpu", "cpu")), strict=True
    ):
        gains = (" / ".join(f"{r[p]['torch'] / r[p][OURS]:.2f}x" for p in PASSES) for r in pair)
        rows.append([pair[0]["name"], pair[0]["layout"], *gains])
    return markdown(rows)


def networks(name):
    rows = [["network", "torch, ms", "flashpool, ms", "gain", "torch, MB", "flashpool, MB"]]
    rows[0] += ["gain in kernel time"] * ("compiled" in name)
    for network, results in load(name).items():
        (before, after), peaks, *kernels = zip(results["torch"], results[OURS], strict=True)
        times = f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}x"
        gains = (f"{theirs / ours:.2f}x" for theirs, ours in kernels)
        rows.append([network, *times, *(f"{peak:.0f}" for peak in peaks), *gains])
    return markdown(rows)


def extras():
    devices = load("gpu/extras"), load("cpu/extras")
    rows = [
        [
            "option",
            *(
                f"{d}: {what}"
                for d in ("GPU", "CPU")
                for what in ("over plain", "gain on hand-made")
            ),
        ]
    ]
    for name in devices[0]:
        rows.append([name])
        for times in (device[name] for device in devices):
            gain = f"{times['hand-made'] / times['feature']:.2f}x" if "hand-made" in times else ""
            rows[-1] += [f"{times['feature'] / times['plain']:.2f}x", gain]
    return markdown(rows)


def overheads():
    gpu, cpu = load("gpu/overheads"), load("cpu/overheads")
    rows = [["call", "GPU: flashpool", "GPU: torch", "CPU: flashpool", "CPU: torch"]]
    for name in gpu["repeated"]:
        rows.append(
            [
                f"{name}, µs",
                *(f"{t:.1f}" for device in (gpu, cpu) for t in device["repeated"][name]),
            ]
        )
    for name, seconds in gpu["first"].items():
        rows.append([f"compiling {name}, s", f"{seconds:.2f}", "", f"{cpu['first'][name]:.2f}", ""])
    return markdown(rows)


def chart(path):
    figure, grid = plt.subplots(
        2, 2, figsize=(10, 5.6), sharey=True, sharex=True, layout="constrained"
    )
    for row, run in zip(grid, (load("gpu/float16"), load("cpu/float32")), strict=True):
        groups = dict(report.families(run["records"]))
        for axes, name in zip(row, PASSES, strict=True):
            for shift, who, colour in ((-0.2, "torch", "#9aa0a6"), (0.2, OURS, "#1a73e8")):
                ratios = [over_floor(groups[family], name, who) for family in report.FAMILIES]
                bars = axes.barh(
                    [i + shift for i in range(len(ratios))], ratios, 0.4, color=colour, label=who
                )
                axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
            axes.axvline(1, color="black", linewidth=0.8)
            axes.set_title(f"{run['setup'].partition(', torch')[0]}: {name}", fontsize=10)
            axes.set(xscale="log", xlim=(0.7, 900), ylim=(5.6, -0.6))
            axes.set_yticks(range(len(report.FAMILIES)), report.FAMILIES)
            axes.spines[["top", "right"]].set_visible(False)
    grid[0][1].legend(frameon=False)
    figure.supxlabel("time over the memory floor (1 is the floor; lower is better)", fontsize=10)
    figure.savefig(path, dpi=110)


def main():
    tables = {
        "gpu_setup": load("gpu/float16")["setup"],
        "cpu_setup": load("cpu/float32")["setup"],
        "gpu_variants": variants("gpu", "float16", "bfloat16", "float32", "perturbed"),
        "indices": families("gpu/indices"),
        "cpu_variants": summaries("float32", "perturbed", "one-thread", "inductor"),
        "avx2": families("cpu/avx2"),
        "one_thread_losses": losses("cpu/one-thread"),
        "dtypes": dtypes(),
        "unpooling": unpooling(),
        "networks": networks("gpu/networks"),
        "compiled": networks("gpu/compiled"),
        "extras": extras(),
        "overheads": overheads(),
    }
    for device, main_run in (("gpu", "gpu/float16"), ("cpu", "cpu/float32")):
        tables |= {f"{device}_families": families(main_run), f"{device}_losses": losses(main_run)}
        tables[f"{device}_windows"] = windows(f"{device}/windows")
    template = (ROOT / "benchmarks/page.md.in").read_text()
    (ROOT / "docs/performance.md").write_text(template.format(**tables))
    chart(ROOT / "docs/performance.png")


if __name__ == "__main__":
    main()
