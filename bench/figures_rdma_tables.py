"""The tables of the runs on emulated RDMA, for docs/performance.md and the README."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from figures_parts import NO_TIME
from figures_rdma import LARGE, SMALL, TOPOLOGIES
from figures_targets import Parts, Row, size_text

Run = dict[str, Any]
Table = tuple[list[str], list[list[str]]]
NAMES = {
    "pair": "Pair",
    "switch:3": "Three on a switch",
    "switch:4": "Four on a switch",
    "ring:4": "Ring of four",
}
VLLM_PARTS = [f"vllm-{topology}" for topology in TOPOLOGIES]
SHOWN = [size << 10 for size in (1, 8, 16, 64, 256, 1024)] + LARGE
BATCHES = {
    "decode": "decode, batch of {}",
    "prefill": "prefill of {}",
    "uneven": "uneven, {} and 1",
}


def over_sockets(run: Run) -> bool:
    return "sockets" in (run.get("tuning") or "") or "Socket" in run.get("settings", {}).values()


def sides(parts: Parts, topology: str) -> tuple[Run, list[Run]]:
    """Braid's run, and NCCL's. Those over TCP count only where none got anywhere over RDMA."""
    runs = parts.get(f"rdma-{topology}", {}).get("runs", ())
    runs = [run for run in runs if "discarded" not in run and run["all_reduce"]]
    own: Run = next((run for run in runs if not run["tuning"]), {})
    rivals = [run for run in runs if run["tuning"]]
    return own, [run for run in rivals if not over_sockets(run)] or rivals


def measured(parts: Parts) -> list[str]:
    return [topology for topology in TOPOLOGIES if sides(parts, topology)[0]]


def best(
    runs: Iterable[Run], kind: str, key: str, pick: Callable[..., float] = min
) -> float | None:
    figures = [run[kind][key] for run in runs if key in run.get(kind, {})]
    return pick(figures) if figures else None


def head_of(parts: Parts, topology: str) -> str:
    rivals = sides(parts, topology)[1]
    if not rivals:
        return f"{NAMES[topology]} (NCCL did not run)"
    return NAMES[topology] + " (NCCL over 10 GbE)" * over_sockets(rivals[0])


def number_text(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:,.0f}" if figure >= 100 else f"{figure:.1f}"


def side_by_side(own: Run, rivals: Sequence[Run], kind: str, key: str, **pick: Any) -> str:
    return " / ".join(number_text(best(runs, kind, key, **pick)) for runs in ([own], rivals))


def rows_of(own: Run, rivals: Sequence[Run], sizes: Sequence[int]) -> Iterator[Row]:
    for size in sizes:
        times = [best(runs, "all_reduce", str(size)) for runs in ([own], rivals)]
        if times[0]:
            yield Row("all_reduce", size, [time for time in times if time], 0, 0)


def speed(own: Run, rivals: Sequence[Run], sizes: Sequence[int]) -> str:
    """A mean is given only over all its sizes."""
    ratios = [row.speedup for row in rows_of(own, rivals, sizes) if len(row.times) == 2]
    return f"{geometric_mean(ratios):.2f}" if len(ratios) == len(sizes) else "-"


def headline(parts: Parts) -> Table:
    """A speed beside TCP over the management network would say nothing of either library."""
    topologies = measured(parts)
    ranges = {
        "1 to 64 KiB, in graphs": [size for size in SMALL if size <= 64 << 10],
        "128 KiB to 1 MiB, in graphs": [size for size in SMALL if size > 64 << 10],
        "4 to 32 MiB, eager": LARGE,
    }
    rows: list[list[str]] = [[name] for name in ranges if topologies]
    for topology in topologies:
        own, rivals = sides(parts, topology)
        rivals = [run for run in rivals if not over_sockets(run)]
        for row, sizes in zip(rows, ranges.values(), strict=True):
            row.append(speed(own, rivals, sizes) if rivals else "only Braid ran on RDMA")
    return ["All-reduce", *(NAMES[topology] for topology in topologies)], rows


def all_reduce(parts: Parts) -> Table:
    topologies = measured(parts)
    return ["Size", *(head_of(parts, topology) for topology in topologies)], [
        [size_text(size)]
        + [
            side_by_side(*sides(parts, topology), "all_reduce", str(size))
            for topology in topologies
        ]
        for size in SHOWN
        if topologies
    ]


def steps(parts: Parts) -> Table:
    topologies = [topology for topology in measured(parts) if sides(parts, topology)[0]["steps"]]
    keys = dict.fromkeys(key for each in topologies for key in sides(parts, each)[0]["steps"])
    rows: list[list[str]] = []
    for key in sorted(keys, key=lambda key: key.split()[0], reverse=True):
        step, batch, tokens = key.split()
        cells = (side_by_side(*sides(parts, topology), "steps", key) for topology in topologies)
        rows.append([f"`{step}`", BATCHES[batch].format(tokens), *cells])
    return ["Step", "Batch", *(head_of(parts, topology) for topology in topologies)], rows


def first_cause(fault: str) -> str:
    """The line of a fault's log that names the cause, as plain text."""
    said = re.search(r"(?m)^braid bench: (.*)", fault)
    line = (said[1] if said else fault).strip().partition("\n")[0].removeprefix("PartError: ")
    line = re.sub(r"/\S*/", "", line)  # The folders of the machine that measured.
    return textwrap.shorten(re.sub(r"[`|]", "'", line), 120, placeholder=" ...")


def without_logs(part: dict[str, Any]) -> dict[str, Any]:
    """The part as it is kept with the docs."""
    if "fault" in part:
        part = part | {"fault": first_cause(part["fault"])}
    if "runs" not in part:
        return part
    runs = [
        run | {"fault": first_cause(run["fault"])} if "fault" in run else run
        for run in part["runs"]
    ]
    return part | {"runs": runs}


def tunings(parts: Parts) -> Table:
    """A row for the tunings that were timed, and one for each run that failed."""
    rows: list[list[str]] = []
    for topology in TOPOLOGIES:
        timed: dict[tuple[str, str], list[str]] = {}
        failed = []
        runs = parts.get(f"rdma-{topology}", {}).get("runs", ())
        # A run that fails at init has not yet said which version it is.
        names = {run["label"]: run["library"] for run in runs if run.get("library")}
        for run in runs:
            library = run.get("library") or names.get(run["label"], run["label"])
            tuning = run["tuning"] or ""
            fault = run.get("discarded") or run.get("fault")
            if fault and NO_TIME not in fault:
                failed.append([NAMES[topology], library, tuning, f"Failed: `{first_cause(fault)}`"])
            elif tuning:
                outcome = "Left out for lack of time" if fault else "Timed"
                timed.setdefault((library, outcome), []).append(tuning)
        rows += [[NAMES[topology], key[0], ", ".join(each), key[1]] for key, each in timed.items()]
        rows += failed
    return ["Nodes", "Library", "Tuning", "Outcome"], rows


def vllm(parts: Parts) -> Table:
    kinds = {
        "tokens_per_second": ("Tokens a second, batch of {}", max),
        "prefill_ms": ("Prefill of {} tokens, ms", min),
    }
    columns = []
    for topology in TOPOLOGIES:
        runs = [
            run for run in parts.get(f"vllm-{topology}", {}).get("runs", ()) if "fault" not in run
        ]
        own = next((run for run in runs if run["library"].startswith("Braid")), None)
        rivals = [
            run for run in runs if run["library"].startswith("NCCL") and not over_sockets(run)
        ]
        if own:
            columns.append((NAMES[topology], own, rivals))
    return ["vLLM, Braid / NCCL", *(name for name, _, _ in columns)], [
        [label.format(key)]
        + [side_by_side(own, rivals, kind, key, pick=pick) for _, own, rivals in columns]
        for kind, (label, pick) in kinds.items()
        for key in dict.fromkeys(key for _, own, _ in columns for key in own[kind])
    ]


def rates_of(part: dict[str, Any]) -> str:
    limits = {"pcie_rate": "each PCIe link", "rate": "each half"}
    texts = [f"{what} at {part[key]}" for key, what in limits.items() if part.get(key)]
    return " and ".join(texts) or "the lab's own rates"


def conditions(parts: Parts) -> str:
    """Where the figures are from, in a sentence for each kind."""
    sentences = []
    for name, part in parts.items():
        where = f"{part['machine']}, with {rates_of(part)}"
        if name.startswith("rdma-"):
            counts = {run.get("multiprocessors") for run in part["runs"]} - {None, 0}
            held = f", and {max(counts)} SMs for each rank" if counts else ""
            data = f", with {part['data']} as their data" if "data" in part else ""
            sentences.append(f"Collectives{data}: {where}{held}.")
        elif name.startswith("vllm-"):
            sentences.append(f"vLLM {part['vllm']}, serving {part['model']}: {where}.")
    return "\n".join(dict.fromkeys(sentences))


def versions(parts: Parts) -> set[str]:
    runs = (run for part in parts.values() for run in part.get("runs", ()))
    return {run["library"] for run in runs if re.search(r"\d", run.get("library", ""))}
