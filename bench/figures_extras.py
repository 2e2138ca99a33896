"""The tables of the extras: packing on the GPU, the fused norm, and slots in device memory."""

from collections.abc import Mapping
from typing import Any

from figures_targets import Parts, lines_of, rows_of, size_text

Table = tuple[list[str], list[list[object]]]
PACKING_GOAL = 40


def word(met: bool) -> str:
    return "yes" if met else "**no**"


def across(corner: str, cells: Mapping[str, Mapping[Any, str]]) -> Table:
    """A row for each outer key, and a column for each inner one."""
    columns = list(dict.fromkeys(key for row in cells.values() for key in row))
    rows: list[list[object]] = [
        [name, *(row.get(key, "-") for key in columns)] for name, row in cells.items()
    ]
    return [corner, *map(str, columns)], rows


def packing(parts: Parts) -> Table:
    heads = ["Blocks", "Threads", "Packing, GB/s", "Unpacking, GB/s", "Plain / packed bytes"]
    keys = ("blocks", "threads", "pack", "unpack", "ratio")
    return [*heads, f"Both over {PACKING_GOAL}"], [
        [*(line[key] for key in keys), word(min(line["pack"], line["unpack"]) > PACKING_GOAL)]
        for line in lines_of(parts, "packing", "pack")
    ]


def fused(parts: Parts) -> Table:
    wires = {"fused-near": "Device memory", "fused-shm": "Shared host memory", "fused-tcp": "TCP"}
    keys = ("sum_us", "separate_us", "fused_us")
    cells = {
        wire: {line["rows"]: " / ".join(f"{line[key]:.1f}" for key in keys) for line in lines}
        for part, wire in wires.items()
        if (lines := lines_of(parts, part, "rows"))
    }
    return across("Rows", cells)


def fused_decode(parts: Parts) -> Table:
    return ["Ranks", "Step with a separate kernel, ms", "Fused", "Gain in tokens a second"], [
        [run["ranks"], f"{run['separate_ms']:.3f}", f"{run['step_ms']:.3f}", f"{run['gain']:+.1%}"]
        for run in lines_of(parts, "fused-decode", "gain")
    ]


def near(parts: Parts) -> Table:
    cells = {
        f"{ranks} ranks": {
            size_text(row.size): " / ".join(f"{time:,.1f}" for time in row.times) for row in rows
        }
        for ranks in (2, 4)
        if (rows := rows_of(parts, f"near{ranks}", "graph"))
    }
    return across("Size", cells)


def tables(parts: Parts) -> dict[str, Table]:
    makers = {"packing": packing, "fused": fused, "fused-decode": fused_decode, "near": near}
    return {name: make(parts) for name, make in makers.items()}
