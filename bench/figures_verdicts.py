"""The targets on a Spark's path, each held against the figures from the emulated NIC."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

import figures_probes
import figures_rdma as rdma
from figures_parts import DRAWN_DATA
from figures_rdma_tables import BATCHES, NAMES, Run, Table, best, over_sockets, sides
from figures_targets import K, Parts, Verdict, lines_of, size_text

SLOWEST_SPEED = 1 / 1.05
OUTRUN = 1.02
PRODUCT_SIDE = 8192
RING_MAX = 16 * K  # The largest call in the ring's target.
KINDS = ("calls", "gapped", "steps")
STEP_SHARES = {"decode": 1 / 2, "prefill": 2 / 3}
SMALL, WIRE, PRODUCT, SLOW, QUIET = (
    "a-small-call",
    "a-large-sum",
    "what-is-left-for-the-model",
    "the-slowest-points",
    "after-a-second-of-quiet",
)


class Point(NamedTuple):
    """A call or a step that Braid and NCCL both made. Times are microseconds."""

    topology: str
    kind: str
    key: str
    own: float
    rival: float

    @property
    def speed(self) -> float:
        return self.rival / self.own

    def __str__(self) -> str:
        if self.kind == "steps":
            step, batch, tokens = self.key.split()
            what = f"`{step}`, {BATCHES[batch].format(tokens)}"
        else:
            operation, size = self.key.split()
            what = f"`{operation}` of {size_text(int(size))}" + " with gaps" * (
                self.kind == "gapped"
            )
        return f"{NAMES[self.topology]}, {what}"


def with_all_calls(run: Run) -> Run:
    sums = {f"all_reduce {size}": time for size, time in run.get("all_reduce", {}).items()}
    return run | {"calls": sums | run.get("calls", {})}


def own_run(parts: Parts, topology: str) -> Run:
    return with_all_calls(sides(parts, topology)[0])


def points_of(parts: Parts, topology: str, *kinds: str) -> Iterator[Point]:
    own = own_run(parts, topology)
    rivals = [with_all_calls(run) for run in sides(parts, topology)[1] if not over_sockets(run)]
    for kind in kinds:
        for key, time in own.get(kind, {}).items():
            if rival := best(rivals, kind, key):
                yield Point(topology, kind, key, time, rival)


def all_points(parts: Parts) -> list[Point]:
    """The slowest first."""
    found = (point for each in rdma.TOPOLOGIES for point in points_of(parts, each, *KINDS))
    return sorted(found, key=lambda point: point.speed)


def times_of(parts: Parts, part: str) -> dict[int, float]:
    return {line["size"]: line["time_us"] for line in lines_of(parts, part, "time_us")}


def span_text(figures: Sequence[float], form: str = ".2f") -> str:
    return " to ".join(dict.fromkeys(format(pick(figures), form) for pick in (min, max)))


def small_calls(parts: Parts, topology: str, kind: str, goal: float) -> Verdict:
    is_gapped = kind == "gapped"
    work = f"The same, with gaps of {rdma.GAP_US} us"
    work = work if is_gapped else f"{NAMES[topology]}, 1 to 64 KiB in graphs"
    verdict = Verdict(work, f"{goal} times NCCL", whole=True, profile=SMALL)
    speeds = {point.key: point.speed for point in points_of(parts, topology, kind)}
    texts = []
    for operation in rdma.DECODE_OPERATIONS:
        keys = [f"{operation} {size}" for size in (rdma.GAPPED if is_gapped else rdma.DECODE)]
        found = [speeds[key] for key in keys if key in speeds]
        verdict.whole &= len(found) == len(keys)
        if found:
            mean = geometric_mean(found)
            texts.append(f"{operation.replace('_', '-')} {mean:.2f} ({span_text(found)})")
            verdict.met &= min(found) >= goal
    verdict.measured = "; ".join(texts)
    return verdict


def near_bare(parts: Parts) -> Verdict:
    """In an all-gather, each rank of a pair sends half the size."""
    verdict = Verdict("Pair, beyond a bare exchange", "1.5 us", whole=True, profile=SMALL)
    floor, own = times_of(parts, "bare-pair"), own_run(parts, "pair")["calls"]
    texts = []
    for operation, shares in (("all_reduce", 1), ("all_gather", 2)):
        pairs = ((own.get(f"{operation} {s}"), floor.get(s // shares)) for s in rdma.DECODE)
        extras = [time - bare for time, bare in pairs if time and bare]
        verdict.whole &= len(extras) == len(rdma.DECODE)
        if extras:
            texts.append(f"{operation.replace('_', '-')} {span_text(extras, '+.1f')} us")
            verdict.met &= max(extras) <= 1.5
            verdict.whole &= min(extras) > -1.5  # Or else the bare exchange was no floor.
    verdict.measured = "; ".join(texts)
    return verdict


def ring(parts: Parts) -> Verdict:
    verdict = Verdict("Ring of four, all-reduce up to 16 KiB", "1.5 times a pair's time")
    pair, four = (own_run(parts, topology)["calls"] for topology in ("pair", "ring:4"))
    keys = [f"all_reduce {size}" for size in rdma.DECODE if size <= RING_MAX]
    if ratios := [four[key] / pair[key] for key in keys if key in pair and key in four]:
        verdict.measured, verdict.profile = span_text(ratios), SMALL
        verdict.met, verdict.whole = max(ratios) <= 1.5, len(ratios) == len(keys)
    return verdict


def is_compared_whole(parts: Parts, topology: str) -> bool:
    """Braid's run has ended well, and NCCL has a time on RDMA for each of its points."""
    own = own_run(parts, topology)
    timed = sum(len(own.get(kind, {})) for kind in KINDS)
    return (
        bool(timed)
        and "fault" not in own
        and len(list(points_of(parts, topology, *KINDS))) == timed
    )


def never_slower(parts: Parts) -> Verdict:
    verdict = Verdict("Any operation, size or step", "never 5% slower than NCCL", profile=SLOW)
    if points := all_points(parts):
        slower = sum(point.speed < SLOWEST_SPEED for point in points)
        worst = f"{points[0].speed:.2f} of NCCL's speed ({points[0]})"
        verdict.measured = f"{slower} of {len(points)} slower; the worst has {worst}"
        verdict.met = not slower
        verdict.whole = all(is_compared_whole(parts, topology) for topology in rdma.TOPOLOGIES)
    return verdict


def steady_wires(parts: Parts) -> dict[str, float]:
    """Bytes a microsecond that a node sends on both halves, while it receives as many.

    The keys are the prefixes of the wires' parts, the faster wire's first. A wire that a sum outran
    is left out: the machine did not hold its rate, so a multiple of it would flatter.
    """
    rates = {}
    for wire in ("", "slow-"):
        for line in lines_of(parts, f"{wire}wire", "half_gbit_per_second"):
            rate = sum(line["half_gbit_per_second"].values()) * 125.0
            names = (f"{wire}bf16-{packing}" for packing in figures_probes.PACKINGS)
            sums = (each for name in names for each in lines_of(parts, name, "wire_bytes"))
            if rate and all(each["wire_bytes"] / each["time_us"] <= OUTRUN * rate for each in sums):
                rates[wire] = rate
    return rates


def over_wire(parts: Parts, packing: str, work: str, goal: float) -> Verdict:
    """A pair's all-reduce sends its size. The fastest steady wire decides."""
    verdict = Verdict(work, f"{goal} times the wire", profile=WIRE)
    wire, rate = next(iter(steady_wires(parts).items()), ("", 0))
    part = f"{wire}bf16-{packing}"
    if rate and (times := times_of(parts, part)):
        speeds = [size / time / rate for size, time in times.items()]
        mean, data = geometric_mean(speeds), parts[part]["data"]
        verdict.measured = (
            f"{mean:.2f} ({span_text(speeds)}) times {rate / 1e3:.1f} GB/s, on {data}"
        )
        verdict.met = min(speeds) >= goal
        verdict.whole = len(times) == len(rdma.LARGE) and data != DRAWN_DATA
    return verdict


def product_lines(parts: Parts) -> list[dict[str, Any]]:
    names = figures_probes.PRODUCT_PARTS
    return [line for name in names for line in lines_of(parts, name, "product")]


def product(parts: Parts) -> Verdict:
    """The rival is NCCL under the setting that leaves the product most."""
    target = "keeps 90%, and more than beside NCCL"
    verdict = Verdict("A matrix product beside a long all-reduce", target, profile=PRODUCT)
    lines = (line for line in product_lines(parts) if line["covered"])
    beside = {line["product"]: line for line in lines if line["side"] == PRODUCT_SIDE}
    kept = {name: line["beside"] / line["alone"] for name, line in beside.items()}
    rivals = [name for name in kept if name.startswith("NCCL")]
    rival = max(rivals, key=kept.__getitem__, default="")
    if "Braid" in kept:
        verdict.measured, verdict.whole = f"{kept['Braid']:.0%}", bool(rival)
        verdict.measured += f"; {kept[rival]:.0%} beside {rival}" if rival else ""
        verdict.met = kept["Braid"] >= 0.9 and kept["Braid"] > kept.get(rival, 0)
        # An all-reduce that starved would leave the product everything.
        rates = [beside.get(name, {}).get("rate_beside") or 0 for name in ("Braid", rival)]
        verdict.met &= rates[0] >= SLOWEST_SPEED * rates[1]
    return verdict


def decode_kernel(parts: Parts) -> Verdict:
    verdict = Verdict("The decode kernel", "256 threads of 40 registers", profile=PRODUCT)
    lines = [line for line in lines_of(parts, "product", "kernel") if line["size"] <= 64 * K]
    if lines:
        threads, registers = (max(line[key] for line in lines) for key in ("threads", "registers"))
        blocks = span_text([line["blocks"] for line in lines], "d")
        verdict.measured = f"{threads} threads of {registers} at most, in {blocks} blocks"
        verdict.met = threads <= 256 and registers <= 40
        verdict.whole = any(line["size"] == 64 * K for line in lines)
    return verdict


def vllm_points(parts: Parts, topology: str, batch: str) -> list[Point]:
    steps = points_of(parts, topology, "steps")
    return [point for point in steps if point.key.startswith(f"tensor_parallel {batch} ")]


def vllm(parts: Parts, batch: str) -> Verdict:
    target = f"{STEP_SHARES[batch]:.2f} of NCCL's time"
    verdict = Verdict(f"vLLM's collectives in {batch}", target, whole=True, profile=SLOW)
    texts = []
    for topology, nodes in (("pair", "a pair"), ("switch:4", "four")):
        shares = [1 / point.speed for point in vllm_points(parts, topology, batch)]
        verdict.whole &= len(shares) == (2 if batch == "decode" else 1)
        if shares:
            texts.append(f"{span_text(shares)} on {nodes}")
            verdict.met &= max(shares) <= STEP_SHARES[batch]
    verdict.measured = "; ".join(texts)
    return verdict


def quiet_times(parts: Parts, names: Iterable[str]) -> dict[bool, float]:
    """The best of those parts, by whether the call was in a graph."""
    lines = [line for name in names for line in lines_of(parts, name, "time_us")]
    return {line["graph"]: line["time_us"] for line in sorted(lines, key=lambda x: -x["time_us"])}


def first_call(parts: Parts) -> Verdict:
    target = "no slower than NCCL; idle under 3% of a core"
    verdict = Verdict("The first call after a second of quiet", target, profile=QUIET)
    own: list[dict[str, Any]] = lines_of(parts, "quiet", "time_us")
    rivals = quiet_times(parts, figures_probes.QUIET_RIVALS)
    shares = [line["quiet_cpu"] for line in lines_of(parts, "idle", "quiet_cpu")]
    if own:
        texts = [
            f"{line['time_us']:.0f} us {'in a graph' if line['graph'] else 'eager'}"
            + (f", against {rivals[line['graph']]:.0f}" if rivals else "")
            for line in own
        ]
        verdict.measured = "; ".join([*texts, *(f"{share:.2%} idle" for share in shares)])
        in_time = not rivals or all(line["time_us"] <= rivals[line["graph"]] for line in own)
        verdict.met = in_time and all(share < 0.03 for share in shares)
        verdict.whole = bool(rivals and shares)
    return verdict


def verdicts(parts: Parts) -> Iterator[Verdict]:
    for topology, goal in (("pair", 2.5), ("switch:3", 3), ("switch:4", 3)):
        yield from (small_calls(parts, topology, kind, goal) for kind in ("calls", "gapped"))
    yield from (near_bare(parts), ring(parts), never_slower(parts))
    yield over_wire(parts, "default", "Pair, bf16 sums of 4 to 32 MiB, with no setting", 1.35)
    yield over_wire(parts, "8bit", "The same, with `BRAID_PACK=8bit`", 1.85)
    yield from (product(parts), decode_kernel(parts))
    yield from (vllm(parts, batch) for batch in STEP_SHARES)
    yield first_call(parts)


def table(parts: Parts) -> Table:
    return ["Work", "Target", "Measured", "Met"], [each.cells() for each in verdicts(parts)]
