"""The tables of the extras: packing on the GPU, the fused norm, and slots in device memory."""

from figures_targets import Parts, lines_of, rows_of, size_text

Table = tuple[list[str], list[list[object]]]
PACKING_GOAL = 40


def word(met: bool) -> str:
    return "yes" if met else "**no**"


def packing(parts: Parts) -> Table:
    heads = ["Blocks", "Threads", "Packing, GB/s", "Unpacking, GB/s", "Plain / packed bytes"]
    keys = ("blocks", "threads", "pack", "unpack", "ratio")
    return [*heads, f"Both over {PACKING_GOAL}"], [
        [*(line[key] for key in keys), word(min(line["pack"], line["unpack"]) > PACKING_GOAL)]
        for line in lines_of(parts, "packing", "pack")
    ]


def fused(parts: Parts) -> Table:
    heads = ["Transport", "Rows", "All-reduce alone, us", "With a separate kernel", "Fused"]
    wires = {"fused-near": "Device memory", "fused-shm": "Shared host memory", "fused-tcp": "TCP"}
    keys = ("rows", "sum_us", "separate_us", "fused_us")
    return [*heads, "Fused is faster"], [
        [wire, *(line[key] for key in keys), word(line["fused_us"] < line["separate_us"])]
        for part, wire in wires.items()
        for line in lines_of(parts, part, "rows")
    ]


def fused_decode(parts: Parts) -> Table:
    return ["Ranks", "Step with a separate kernel, ms", "Fused", "Gain in tokens a second"], [
        [run["ranks"], f"{run['separate_ms']:.3f}", f"{run['step_ms']:.3f}", f"{run['gain']:+.1%}"]
        for run in lines_of(parts, "fused-decode", "gain")
    ]


def near(parts: Parts) -> Table:
    return ["Ranks", "Size", "Device memory, us", "Host memory, us", "Ratio"], [
        [ranks, size_text(row.size), *(f"{time:,.1f}" for time in row.times), f"{row.speedup:.2f}"]
        for ranks in (2, 4)
        for row in rows_of(parts, f"near{ranks}", "graph")
    ]


def tables(parts: Parts) -> dict[str, Table]:
    makers = {"packing": packing, "fused": fused, "fused-decode": fused_decode, "near": near}
    return {name: make(parts) for name, make in makers.items()}
