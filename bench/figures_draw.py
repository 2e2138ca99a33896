"""Rewrites what stands between a page's `<!-- figures: NAME -->` and `<!-- end -->`, with plots."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

import figures_extras
import figures_profiles
import figures_rdma_tables as rdma
import figures_targets as targets
import figures_verdicts
from figures_probes import FOR_PROFILES
from figures_rdma import LARGE, SMALL
from figures_targets import RANKS, Parts, lines_of, rows_of, size_text

NOTHING = "Not measured yet."


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A column in which no row has a figure is left out."""
    listed = list(rows)
    if not listed:
        return NOTHING
    kept = [i for i in range(len(heads)) if any(str(row[i]).strip("-, ") for row in listed)]
    return targets.table([heads[i] for i in kept], [[row[i] for i in kept] for row in listed])


def plot(parts: Parts, page: Path) -> str:
    topologies = rdma.measured(parts)
    if not topologies:
        return ""
    # Only drawing needs matplotlib.
    from matplotlib import figure, rc_context

    # Text stays text, which keeps the file small, and the salt keeps its ids the same.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "braid", "font.size": 9}):
        sheet = figure.Figure(figsize=(2.8 * len(topologies), 2.8), layout="constrained")
        panels = sheet.subplots(1, len(topologies), squeeze=False, sharey=True)[0]
        for axes, topology in zip(panels, topologies, strict=True):
            rows = list(rdma.rows_of(*rdma.sides(parts, topology), SMALL + LARGE))
            for index, label in enumerate(("Braid", "NCCL's best")):
                if points := [(row.size, row.times[index]) for row in rows if row.times[index:]]:
                    axes.loglog(*zip(*points, strict=True), ".-", label=label)
            ticks = [1 << n for n in (10, 15, 20, 25)]
            axes.set_xticks(ticks, [size_text(size) for size in ticks])
            axes.minorticks_off()
            axes.set_title(rdma.head_of(parts, topology), fontsize=9)
            axes.legend(frameon=False)
        panels[0].set_ylabel("microseconds")
        path = page.parent / "figures/rdma.svg"
        path.parent.mkdir(exist_ok=True)
        sheet.savefig(path, metadata={"Date": None, "Creator": None})
    return "![An all-reduce's time against its size, on emulated RDMA](figures/rdma.svg)\n\n"


def hardware(parts: Parts) -> str:
    places: dict[str, list[str]] = {}
    for name, part in parts.items():
        note = " (failed)" if "fault" in part else " (no MPS)" if part.get("without_mps") else ""
        listed = places.setdefault(f"{part['machine']}, on {part['date']}", [])
        shown = "the profiles" if name in FOR_PROFILES and not note else f"`{name}`{note}"
        listed += [shown] * (shown not in listed)
    named = {name for part in parts.values() for name in part.get("libraries", ())}
    libraries = sorted(named | rdma.versions(parts))
    lines = [f"- {place}: {', '.join(names)}." for place, names in places.items()]
    lines += [f"- Libraries: {', '.join(libraries)}."] if libraries else []
    return "\n".join(lines) or NOTHING


def over_tcp(parts: Parts) -> str:
    lines = []
    for ranks in RANKS:
        sections = [rows_of(parts, f"tcp{ranks}", section) for section in ("graph", "eager")]
        whole = targets.is_whole(parts, f"tcp{ranks}", "graph", "eager")
        if whole and "fault" not in parts[f"tcp{ranks}"] and sections[0][-1].size == 1 << 20:
            shown = (row for row in sections[0] if row.size in (1 << 10, 1 << 16, 1 << 20))
            pairs = (f"{row.times[0]:,.0f} / {min(row.times[1:]):,.0f}" for row in shown)
            means = (geometric_mean(row.speedup for row in rows) for rows in sections)
            lines.append([ranks, *pairs, *(f"{mean:.2f}" for mean in means)])
    return table(["Ranks", "1 KiB", "64 KiB", "1 MiB", "Speed in graphs", "Speed, eager"], lines)


def errors(parts: Parts) -> str:
    sums = lines_of(parts, "pytorch", "sum")

    def cell(kind: str, name: str) -> str:
        return " / ".join(f"{line['errors'][name]:.2e}" for line in sums if line["sum"] == kind)

    kinds = dict.fromkeys(line["sum"] for line in sums)
    lines = (
        [kind, *(cell(kind, name) for name in ("Braid", "NCCL", "rounded once"))] for kind in kinds
    )
    return table(["Type", "Braid", "NCCL", "Exact, rounded once"], lines)


def deterministic(parts: Parts) -> str:
    rows = rows_of(parts, "deterministic", "graph")
    cells = {
        name: {size_text(row.size): f"{row.times[index]:,.1f}" for row in rows}
        for index, name in enumerate(("Usual, us", "Deterministic, us"))
        if rows
    }
    return table(*figures_extras.across("Size", cells))


def rewrite(page: Path, sections: dict[str, str]) -> None:
    text = page.read_text()
    for name, body in sections.items():
        found = re.search(rf"<!-- figures: {name} -->(.*?)<!-- end -->", text, re.DOTALL)
        if not found:
            raise ValueError(f"{page} lacks the markers for '{name}'")
        text = f"{text[: found.start(1)]}\n\n{body}\n\n{text[found.end(1) :]}"
    page.write_text(text)


def headline(parts: Parts) -> str:
    tables = [table(*make(parts)) for make in (rdma.headline, rdma.vllm)]
    blocks = [text for text in (*tables, rdma.conditions(parts)) if text not in ("", NOTHING)]
    return "\n\n".join(blocks) or NOTHING


def draw(parts: Parts, page: Path) -> None:
    sections = {
        "hardware": hardware(parts),
        "conditions": rdma.conditions(parts) or NOTHING,
        "all-reduce": plot(parts, page) + table(*rdma.all_reduce(parts)),
        "steps": table(*rdma.steps(parts)),
        "vllm": table(*rdma.vllm(parts)),
        "tunings": table(*rdma.tunings(parts)),
        "tcp": over_tcp(parts),
        "targets": table(*figures_verdicts.table(parts)),
        "floors": targets.table_of_targets(parts),
        "errors": errors(parts),
        "deterministic": deterministic(parts),
    }
    more = figures_profiles.tables(parts) | figures_extras.tables(parts)
    sections |= {name: table(*cells) for name, cells in more.items()}
    rewrite(page, sections)
    rewrite(page.parent.parent / "README.md", {"headline": headline(parts)})
