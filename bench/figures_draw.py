"""Rewrites what stands between a page's `<!-- figures: NAME -->` and `<!-- end -->`, with plots."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import figures_extras
import figures_targets as targets
from figures_targets import RANKS, Parts, Row, lines_of, rows_of, size_text

NOTHING = "Not measured yet."
NCCL = ("Braid", "NCCL", "NCCL, tuned")


class Panel(NamedTuple):
    title: str
    names: Sequence[str]
    rows: list[Row]


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], empty: str = NOTHING) -> str:
    listed = list(rows)
    return targets.table(heads, listed) if listed else empty


def plot(page: Path, name: str, panels: Sequence[Panel]) -> str:
    panels = [panel for panel in panels if panel.rows]
    if not panels:
        return ""
    # Only drawing needs matplotlib.
    from matplotlib import figure, rc_context

    # Text stays text, which keeps the file small, and the salt keeps its ids the same.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "braid", "font.size": 9}):
        sheet = figure.Figure(figsize=(3.2 * len(panels), 2.8), layout="constrained")
        for axes, panel in zip(
            sheet.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            sizes = [row.size for row in panel.rows]
            for index, label in enumerate(panel.names):
                axes.loglog(sizes, [row.times[index] for row in panel.rows], ".-", label=label)
            ticks = [size for size in (1 << n for n in range(10, 31, 6)) if size <= max(sizes)]
            axes.set_xticks(ticks, [size_text(size) for size in ticks])
            axes.minorticks_off()
            axes.set(title=panel.title, ylabel="microseconds")
            axes.legend(frameon=False)
        path = page.parent / "figures" / f"{name}.svg"
        path.parent.mkdir(exist_ok=True)
        sheet.savefig(path, metadata={"Date": None, "Creator": None})
    return f"![Time against size: {name}](figures/{name}.svg)\n\n"


def hardware(parts: Parts) -> str:
    places: dict[str, list[str]] = {}
    for name, part in parts.items():
        note = " (failed)" if "fault" in part else " (no MPS)" if part.get("without_mps") else ""
        places.setdefault(f"{part['machine']}, on {part['date']}", []).append(f"`{name}`{note}")
    libraries = sorted({name for part in parts.values() for name in part.get("libraries", ())})
    lines = [f"- {place}: {', '.join(names)}." for place, names in places.items()]
    lines += [f"- Libraries: {', '.join(libraries)}."] if libraries else []
    return "\n".join(lines) or NOTHING


def all_reduce(parts: Parts, page: Path) -> str:
    text = ""
    for name, steps in (("graph", ["graph"]), ("eager", ["eager", "large", "largest"])):
        rows = {n: rows_of(parts, f"tcp{n}", *steps) for n in RANKS}
        text += plot(page, name, [Panel(f"{n} ranks, {name}", NCCL, rows[n]) for n in RANKS])
    cells: dict[tuple[str, str], dict[int, str]] = {}
    shown = {1 << n for n in (10, 14, 16, 20, 24, 28)}
    for step, how in (("graph",) * 2, ("pause",) * 2, ("large", "eager"), ("largest", "eager")):
        for ranks in RANKS:
            for row in rows_of(parts, f"tcp{ranks}", step):
                if row.size in shown:
                    pair = f"{row.times[0]:,.0f} / {min(row.times[1:]):,.0f}"
                    cells.setdefault((how, size_text(row.size)), {})[ranks] = pair
    lines = ([*key, *(cell.get(n, "") for n in RANKS)] for key, cell in cells.items())
    return text + table(["Call", "Size", *(f"{n} ranks" for n in RANKS)], lines)


def shortfalls(parts: Parts) -> str:
    if not any(rows_of(parts, f"tcp{ranks}", "graph") for ranks in RANKS):
        return NOTHING
    heads = ["Operation", "Ranks", "Call"]
    slower = [*heads, "Size", "Braid, us", "NCCL, us"]
    return (
        table(slower, targets.slower_points(parts), "No point is over 5% slower than NCCL.")
        + "\n\n"
        + table([*heads, "Cliff", "Braid, us"], targets.cliffs(parts), "There is no cliff.")
    )


def exchange(parts: Parts) -> str:
    floor = targets.floor_of(parts, "exchange")
    rows = rows_of(parts, "copied", "graph")
    lines = ([size_text(row.size), row.times[0], floor.get(row.size, "")] for row in rows)
    return table(["Size", "Braid, us", "Bare exchange, us"], lines)


def stages(parts: Parts) -> str:
    lines: list[list[object]] = []
    speeds: list[list[object]] = []
    for ranks in RANKS:
        wire = targets.floor_of(parts, f"tcp{ranks}", "bare-tcp")
        gpu = {row.size: row.times[0] for row in rows_of(parts, f"shm{ranks}", "graph")}
        times = {
            row.size: (wire[row.size], gpu[row.size], row.times[0], min(row.times[1:]))
            for row in rows_of(parts, f"tcp{ranks}", "graph")
            if row.size in wire and row.size in gpu
        }
        for size, (bare, shared, own, nccl) in times.items():
            if size in (1 << 10, 1 << 16, 1 << 20):
                figures = (bare, shared, bare + shared, own, nccl / 3)
                lines.append([ranks, size_text(size), *(f"{time:.0f}" for time in figures)])
        if times:
            both = geometric_mean(nccl / (a + b) for a, b, _, nccl in times.values())
            real = geometric_mean(nccl / own for _, _, own, nccl in times.values())
            speeds.append([ranks, f"{both:.2f}", f"{real:.2f}"])
    heads = ["Ranks", "Size", "Bare TCP", "No network", "Their sum", "Braid", "A third of NCCL"]
    return f"{table(heads, lines)}\n\n{table(['Ranks', 'At their sum', 'Braid'], speeds, '')}"


def apart(parts: Parts) -> str:
    lines = []
    for ranks in RANKS:
        steps = [rows_of(parts, f"apart{ranks}", step) for step in ("graph", "eager")]
        whole = targets.is_whole(parts, f"apart{ranks}", "graph", "eager")
        if whole and "fault" not in parts[f"apart{ranks}"] and steps[0][-1].size == 1 << 20:
            shown = (row for row in steps[0] if row.size in (1 << 10, 1 << 16, 1 << 20))
            pairs = (f"{row.times[0]:,.0f} / {min(row.times[1:]):,.0f}" for row in shown)
            means = (geometric_mean(row.speedup for row in rows) for rows in steps)
            lines.append([ranks, *pairs, *(f"{mean:.2f}" for mean in means)])
    return table(["Ranks", "1 KiB", "64 KiB", "1 MiB", "Speed in graphs", "Speed, eager"], lines)


def host_memory(parts: Parts, page: Path) -> str:
    wires = {"mpi-shm": "Shared memory", "mpi-tcp": "TCP"}
    names = ("Braid", "Open MPI")
    panels = [Panel(title, names, rows_of(parts, part, "eager")) for part, title in wires.items()]
    return plot(page, "host", panels).strip() or NOTHING


def decode(parts: Parts) -> str:
    keys = ("tokens_per_second", "step_ms", "collectives_ms")
    lines = (
        [ranks, name, *(f"{run[key]:.2f}" for key in keys)]
        for ranks in (2, 4)
        for name, run in parts.get(f"decode{ranks}", {}).get("runs", {}).items()
    )
    return table(["Ranks", "Run", "Tokens a second", "Step, ms", "Collectives, ms"], lines)


def kernels(parts: Parts) -> str:
    keys = ("kernel", "blocks", "threads", "registers", "shared_bytes", "local_bytes")
    heads = ["Kernel", "Blocks, at most", "Threads", "Registers", "Shared bytes", "Local bytes"]
    return table(heads, ([k[key] for key in keys] for k in lines_of(parts, "floors", "kernel")))


def product(parts: Parts) -> str:
    lines = []
    for line in lines_of(parts, "pytorch", "product"):
        kept = f"{line['beside'] / line['alone']:.0%}"
        note = "" if line["covered"] else ", but the all-reduces ended first"
        lines.append([line["product"], line["alone"], line["beside"], kept + note])
    return table(["All-reduce by", "Alone, TFLOP/s", "Beside it", "Kept"], lines)


def errors(parts: Parts) -> str:
    names = ("Braid", "NCCL", "rounded once")
    lines = (
        [line["sum"], size_text(line["size"]), *(f"{line['errors'][name]:.2e}" for name in names)]
        for line in lines_of(parts, "pytorch", "sum")
    )
    return table(["Type", "Size", "Braid", "NCCL", "Exact, rounded once"], lines)


def deterministic(parts: Parts) -> str:
    lines = (
        [size_text(row.size), *(f"{time:,.1f}" for time in row.times), f"{row.speedup:.2f}"]
        for row in rows_of(parts, "deterministic", "graph")
    )
    return table(["Size", "Usual, us", "Deterministic, us", "Ratio"], lines)


def rewrite(page: Path, sections: dict[str, str]) -> None:
    text = page.read_text()
    for name, body in sections.items():
        found = re.search(rf"<!-- figures: {name} -->(.*?)<!-- end -->", text, re.DOTALL)
        if not found:
            raise ValueError(f"{page} lacks the markers for '{name}'")
        text = f"{text[: found.start(1)]}\n\n{body}\n\n{text[found.end(1) :]}"
    page.write_text(text)


def draw_extras(parts: Parts, page: Path) -> None:
    sections = {name: table(*cells) for name, cells in figures_extras.tables(parts).items()}
    own = {name: part for name, part in parts.items() if figures_extras.is_extra(name)}
    rewrite(page, sections | {"hardware": hardware(own)})


def draw(parts: Parts, page: Path) -> None:
    sections = {
        "hardware": hardware(parts),
        "targets": targets.table_of_targets(parts),
        "all-reduce": all_reduce(parts, page),
        "apart": apart(parts),
        "shortfalls": shortfalls(parts),
        "exchange": exchange(parts),
        "stages": stages(parts),
        "host-memory": host_memory(parts, page),
        "decode": decode(parts),
        "kernels": kernels(parts),
        "product": product(parts),
        "errors": errors(parts),
        "deterministic": deterministic(parts),
    }
    rewrite(page, sections)
    draw_extras(parts, page.with_name("extras.md"))
