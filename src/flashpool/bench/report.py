"""Tables of measured records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from flashpool.bench.run import OURS, PASSES

type Record = dict[str, Any]
type Times = dict[str, float]
type Rows = list[list[str]]

FAMILIES = ("downsample", "overlap", "stride1-small", "global", "adaptive", "stride1-large")


def best_peer(times: Times) -> float | None:
    return min((time for who, time in times.items() if who not in (OURS, "floor")), default=None)


def mean_ratio(
    records: Sequence[Record], name: str, other: Callable[[Times], float | None]
) -> float | None:
    """The geometric mean of another time over flashpool's, where there is one."""
    pairs = [(other(record[name]), record[name][OURS]) for record in records if name in record]
    ratios = [theirs / ours for theirs, ours in pairs if theirs]
    return geometric_mean(ratios) if ratios else None


def families(records: Sequence[Record]) -> Iterator[tuple[str, list[Record]]]:
    for family in dict.fromkeys([*FAMILIES, *(record["family"] for record in records)]):
        if members := [record for record in records if record["family"] == family]:
            yield family, members
    yield "all", list(records)


def by_family(records: Sequence[Record]) -> Rows:
    columns: dict[str, Callable[[Times], float | None]] = {
        "over floor": lambda times: times[OURS] ** 2 / times["floor"],
        "gain on torch": lambda times: times.get("torch"),
    }
    if any(set(record["forward"]) - {OURS, "floor", "torch"} for record in records):
        columns["gain on best peer"] = best_peer
    rows = [["family", "cases", *(f"{name} {title}" for name in PASSES for title in columns)]]
    for family, members in families(records):
        ratios = [mean_ratio(members, name, other) for name in PASSES for other in columns.values()]
        rows.append([family, str(len(members)), *(f"{r:.2f}x" if r else "" for r in ratios)])
    return rows


def by_case(records: Sequence[Record], losses: float | None = None) -> Rows:
    """With `losses`, only where flashpool takes longer than that many times the best peer."""
    rows = [["case", "layout", "pass", "flashpool µs", "floor µs", "best peer", "peer µs"]]
    for record in records:
        for name in filter(record.__contains__, PASSES):
            times, best = record[name], best_peer(record[name])
            if losses is None or (best and times[OURS] > losses * best):
                peer = [who for who, time in times.items() if time == best][-1:] or [""]
                cells = f"{times[OURS]:.1f}", f"{times['floor']:.1f}", *peer
                rows.append(
                    [record["name"], record["layout"], name, *cells, f"{best:.1f}" if best else ""]
                )
    return rows
