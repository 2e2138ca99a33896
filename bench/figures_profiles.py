"""The tables that show what binds each target."""

from collections.abc import Iterator

import figures_rdma as rdma
from figures_probes import PACKINGS, PROFILED, QUIET_RIVALS, share_of
from figures_rdma import RANKS
from figures_rdma_tables import NAMES, Table, number_text, sides
from figures_targets import K, Parts, lines_of, size_text
from figures_verdicts import (
    RING_MAX,
    SLOWEST_SPEED,
    STEP_SHARES,
    Point,
    all_points,
    own_run,
    points_of,
    product_lines,
    quiet_times,
    steady_wires,
    times_of,
    vllm_points,
    with_all_calls,
)

SLOW_POINTS_SHOWN = 5


def less(figure: float | None, other: float | None) -> float | None:
    return None if figure is None or other is None else figure - other


def small_call_rows(parts: Parts, topology: str, operation: str) -> Iterator[list[str]]:
    own = own_run(parts, topology)
    rivals = {point.key: point.rival for point in points_of(parts, topology, "calls")}
    nics, bares = times_of(parts, f"nic-{topology}"), times_of(parts, f"bare-{topology}")
    sums = operation == "all_reduce"
    no_nics = times_of(parts, f"no-nic-{RANKS[topology]}") if sums else {}
    for size in (size for size in PROFILED if topology != "ring:4" or size <= RING_MAX):
        key, sent = f"{operation} {size}", size if sums else share_of(size, topology)
        if key not in own["calls"] or sent not in bares:
            continue
        time, bare = own["calls"][key], bares[sent]
        figures = [nics.get(sent), less(bare, nics.get(sent)), time - bare, time]
        figures += [own.get("gapped", {}).get(key), no_nics.get(size), rivals.get(key)]
        figures += [rivals[key] / bare if key in rivals else None]
        name = f"{NAMES[topology]}, {size_text(size)}" + ("" if sums else ", all-gather")
        yield [name, *map(number_text, figures)]


def small_call(parts: Parts) -> Table:
    calls = [(topology, "all_reduce") for topology in RANKS]
    calls += [(topology, "all_gather") for topology in RANKS if topology != "ring:4"]
    heads = ["Call", "NIC", "GPU", "Protocol", "Braid", "With gaps", "No NIC", "NCCL"]
    rows = [row for call in calls for row in small_call_rows(parts, *call)]
    return [*heads, "NCCL / floor"], rows


def small_timeline(parts: Parts) -> Table:
    rows = []
    for topology in RANKS:
        for line in lines_of(parts, f"timeline-{topology}", "own"):
            both = line["own"], line["bare"]
            stages = [[each[name] for each in both] for name in ("hops", "forwarding", "between")]
            stages += [[sum(each.values()) for each in both]]
            cells = (" / ".join(map(number_text, each)) if any(each) else "-" for each in stages)
            rows.append([f"{NAMES[topology]}, {size_text(line['size'])}", *cells])
    return ["Braid / bare", "In the hops", "Forwarding", "Between calls", "A call"], rows


def packing_name(packing: str) -> str:
    return "Not set" if packing == "default" else f"`{packing}`"


def large_timeline(parts: Parts) -> Table:
    rows = []
    rate = steady_wires(parts).get("", 0)
    for packing in PACKINGS if rate else ():
        for line in lines_of(parts, f"timeline-bf16-{packing}", "own"):
            stages, on_wire = line["own"], line["wire_bytes"] / rate
            times = [on_wire, stages["flying"] - on_wire, stages["within"], stages["between"]]
            cells = [f"{time:,.0f}" for time in (*times, sum(times))]
            cells += [
                f"{line['size'] / time / rate:.2f}" for time in (sum(times), stages["flying"])
            ]
            rows.append([packing_name(packing), size_text(line["size"]), *cells])
    heads = ["`BRAID_PACK`", "Size", "The wire", "The NIC's lag", "Stalls", "Between calls"]
    return [*heads, "A call", "Times the wire", "If never empty"], rows


def large_sum(parts: Parts) -> Table:
    rows = []
    for wire, rate in steady_wires(parts).items():
        for packing in PACKINGS:
            if lines := lines_of(parts, f"{wire}bf16-{packing}", "wire_bytes"):
                speeds = (f"{line['size'] / line['time_us'] / rate:.2f}" for line in lines)
                shrunk = (f"{line['size'] / line['wire_bytes']:.2f}" for line in lines)
                busy = (f"{line['wire_bytes'] / line['time_us'] / rate:.0%}" for line in lines)
                idle = (f"{line['time_us'] - line['wire_bytes'] / rate:.0f}" for line in lines)
                cells = map(", ".join, (speeds, shrunk, busy, idle))
                rows.append([f"{rate / 1e3:.1f}", packing_name(packing), *cells])
    heads = ["Wire, GB/s", "`BRAID_PACK`", "Times the wire", "Plain / sent bytes"]
    return [*heads, "The wire is busy", "It is idle, us"], rows


def product(parts: Parts) -> Table:
    kernels = (line for line in lines_of(parts, "product", "kernel") if line["size"] > 64 * K)
    shapes = {k["kernel"]: f"{k['blocks']} x {k['threads']} x {k['registers']}" for k in kernels}
    rows = []
    for line in sorted(product_lines(parts), key=lambda line: -line["side"]):
        kept = f"{line['beside'] / line['alone']:.0%}"
        kept += "" if line["covered"] else ", but the product ended last"
        rates = " / ".join(number_text(line.get(key)) for key in ("rate_alone", "rate_beside"))
        figures = [str(line["alone"]), str(line["beside"]), kept, rates]
        rows.append(
            [str(line["side"]), line["product"], *figures, shapes.get(line["product"], "-")]
        )
    heads = ["Side", "Beside", "Alone, TFLOP/s", "Beside it", "Kept"]
    return [*heads, "Its GB/s, alone / meanwhile", "Blocks x threads x registers"], rows


def calls_and_bytes(parts: Parts, point: Point) -> tuple[int, float] | None:
    """The bytes are the least that the busiest node must send or receive, unpacked."""
    ranks = RANKS[point.topology]
    others = (ranks - 1) / ranks
    name, *rest = point.key.split()
    if point.kind != "steps":
        whole = name in ("broadcast", "reduce", "sendrecv")
        return 1, int(rest[0]) * (2 * others if name == "all_reduce" else 1 if whole else others)
    if not (found := own_run(parts, point.topology).get("step_sizes", {}).get(point.key)):
        return None
    calls, size = found
    if name == "tensor_parallel":  # All but the logits are all-reduced.
        logits = 2 * rdma.VOCABULARY * (int(rest[1]) if rest[0] == "decode" else 1)
        return calls, (2 * size - logits) * others
    return calls, size * (1 if name == "pipeline_parallel" else others)


def copying_times(parts: Parts, point: Point, plain_bytes: float) -> list[float | None]:
    """What the NIC's threads take for those bytes, in Braid's run and in NCCL's best."""
    own, rivals = sides(parts, point.topology)
    winners = (
        run
        for run in map(with_all_calls, rivals)
        if run.get(point.kind, {}).get(point.key) == point.rival
    )
    return [
        plain_bytes * run.get("packed", {}).get(point.key, 1) / run["copy_rate"]
        if run.get("copy_rate")
        else None
        for run in (own, next(winners))
    ]


def times_of_sums(parts: Parts, point: Point) -> list[float | None]:
    """A tensor-parallel step's all-reduces, as Braid's lone calls and as bare exchanges."""
    own = own_run(parts, point.topology)
    if not point.key.startswith("tensor_parallel") or point.key not in own.get("step_sizes", {}):
        return [None, None]
    count = own["step_sizes"][point.key][0] - 1  # The other call gathers the logits.
    size = 2 * rdma.HIDDEN * int(point.key.split()[-1])
    bare = times_of(parts, f"bare-{point.topology}").get(size)
    return [each and count * each for each in (own["calls"].get(f"all_reduce {size}"), bare)]


def slow_points(parts: Parts) -> Table:
    points = [point for point in all_points(parts) if point.speed < SLOWEST_SPEED]
    points = points[:SLOW_POINTS_SHOWN]
    for topology in ("pair", "switch:4"):
        for batch, share in STEP_SHARES.items():
            points += [
                each for each in vllm_points(parts, topology, batch) if 1 / each.speed > share
            ]
    rows = []
    for point in dict.fromkeys(points):
        work, rate = calls_and_bytes(parts, point), steady_wires(parts).get("")
        floors = [work[1] / rate if work and rate else None, *times_of_sums(parts, point)]
        is_call = point.kind != "steps"  # A step does not tell how much of it was packed.
        floors += copying_times(parts, point, work[1]) if work and is_call else [None, None]
        rows.append([str(point), *map(number_text, [point.own, point.rival, *floors])])
    heads = ["Point", "Braid", "NCCL", "Its bytes on the wire"]
    heads += ["Its sums as lone calls", "As bare exchanges"]
    return [*heads, "Copying Braid's bytes", "Copying NCCL's"], rows


def quiet(parts: Parts) -> Table:
    rows = []
    for name, names in (("Braid", ["quiet"]), ("NCCL", [*QUIET_RIVALS])):
        if times := quiet_times(parts, names):
            rows.append([name, *(number_text(times.get(g)) for g in (True, False))])
    return ["Library", "From a graph, us", "Eager"], rows


def tables(parts: Parts) -> dict[str, Table]:
    makers = {
        "small-call": small_call,
        "small-timeline": small_timeline,
        "large-sum": large_sum,
        "large-timeline": large_timeline,
        "product": product,
        "slow-points": slow_points,
        "quiet": quiet,
    }
    return {name: make(parts) for name, make in makers.items()}
