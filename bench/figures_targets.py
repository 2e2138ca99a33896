"""The targets that need no lab. A target is met only if all its figures are there."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, NamedTuple

Parts = dict[str, Any]
K, M = 1 << 10, 1 << 20
RANKS = (2, 3, 4)


class Row(NamedTuple):
    operation: str
    size: int
    times: list[float]
    host_us: float
    quiet_cpu: float

    @property
    def speedup(self) -> float:
        return min(self.times[1:]) / self.times[0]


@dataclass
class Verdict:
    work: str
    target: str
    measured: str = ""
    met: bool = True
    whole: bool = False
    profile: str = ""  # The anchor of the section that shows what binds it.

    def cells(self) -> list[str]:
        word = "**no**" if not self.met else "yes" if self.whole else "incomplete"
        word += f": [profile](#{self.profile})" if self.profile and not self.met else ""
        return [self.work, self.target, self.measured, word if self.measured else "not measured"]


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def size_text(size: int) -> str:
    return f"{size / M:.3g} MiB" if size >= 0.99 * M else f"{size / K:.3g} KiB"


def rows_of(parts: Parts, part: str, *sections: str) -> list[Row]:
    found = parts.get(part, {}).get("sections", {})
    return [Row(*row) for section in sections if section in found for row in found[section]["rows"]]


def is_whole(parts: Parts, part: str, *sections: str) -> bool:
    """Without MPS, ranks take turns on the GPU and the times say nothing of either library."""
    found = parts.get(part, {}).get("sections", {})
    full = all(s in found and len(found[s]["rows"]) == found[s]["expected"] for s in sections)
    return full and not parts[part]["without_mps"]


def lines_of(parts: Parts, part: str, key: str) -> list[dict[str, Any]]:
    return [line for line in parts.get(part, {}).get("lines", ()) if key in line]


def floor_of(parts: Parts, name: str) -> dict[int, float]:
    lines = lines_of(parts, "floors", "floor")
    return {line["size"]: line["time_us"] for line in lines if line["floor"] == name}


def against_mpi(parts: Parts) -> Verdict:
    wires = {"mpi-shm": "shared memory", "mpi-tcp": "TCP"}
    means = {
        wire: geometric_mean(row.speedup for row in rows)
        for part, wire in wires.items()
        if (rows := rows_of(parts, part, "eager"))
    }
    return Verdict(
        "Host memory, 1 KiB to 64 MiB",
        "1.2 times Open MPI's speed",
        ", ".join(f"{mean:.2f} ({wire})" for wire, mean in means.items()),
        all(mean >= 1.2 for mean in means.values()),
        all(is_whole(parts, part, "eager") for part in wires),
    )


def near_exchange(parts: Parts) -> Verdict:
    verdict = Verdict("Copied shared memory, up to 64 KiB", "within 4 us of a bare exchange")
    floor, rows = floor_of(parts, "exchange"), rows_of(parts, "copied", "graph")
    if gaps := [row.times[0] - floor[row.size] for row in rows if row.size in floor]:
        verdict.measured = f"{min(gaps):+.1f} to {max(gaps):+.1f} us"
        verdict.met = max(gaps) <= 4
        verdict.whole = is_whole(parts, "copied", "graph") and len(gaps) == len(rows)
    return verdict


def near_copy(parts: Parts) -> Verdict:
    verdict = Verdict("Shared host memory, 256 MiB", "75% of a bare two-way copy")
    for row in rows_of(parts, "shared", "largest"):
        if bare := floor_of(parts, "copy").get(row.size):
            share = bare / row.times[0]
            verdict.measured = f"{share:.0%}: {row.times[0] / 1e3:.1f} ms against {bare / 1e3:.1f}"
            verdict.met, verdict.whole = share >= 0.75, is_whole(parts, "shared", "largest")
    return verdict


def host_time(parts: Parts) -> Verdict:
    verdict = Verdict("A call on the host", "under 3 us beyond the launch")
    for row in rows_of(parts, "shared", "host"):
        for bare in floor_of(parts, "launch").values():
            verdict.measured = f"{row.host_us - bare:.1f} us: {row.host_us:.1f} against {bare:.1f}"
            verdict.met, verdict.whole = row.host_us - bare < 3, True
    return verdict


def table_of_targets(parts: Parts) -> str:
    judges = (near_exchange, near_copy, against_mpi, host_time)
    verdicts = (judge(parts) for judge in judges)
    return table(["Work", "Target", "Measured", "Met"], (each.cells() for each in verdicts))
