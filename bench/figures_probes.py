"""The parts of bench/figures that the targets and their profiles need beside the runs on RDMA.

Each has launches of its own, so one that fails loses only its own figures.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import figures_rdma as rdma
import figures_timeline as timeline
from figures_parts import (
    HOST_SLOTS,
    ROOT,
    K,
    PartError,
    Record,
    Setup,
    Words,
    json_lines,
    output_of,
)

PROFILED = (K, 4 * K, 8 * K, 16 * K, 32 * K, 64 * K)
LARGEST_DECODE = 128 * K  # A sum in a decode step of 32 sequences.
TIMELINED = (4 * K, 16 * K)
PACKINGS = {"default": {}, "off": {"BRAID_PACK": "off"}, "8bit": {"BRAID_PACK": "8bit"}}
LOSSY_PERCENT = 5  # A sum of two 8-bit terms is off by about 1%, and one wrong slot by far more.
SLOW_RATE = "20G"  # Here the wire binds, and not the GPU or the emulation.
QUIET_MS = 1100
QUIET_RIVALS = {"quiet-nccl": "unmixed", "quiet-nccl-lean": "unmixed+lean"}
# With the `NCCL_MAX_CTAS` that NCCL gets. It reads that once, so each limit needs a launch.
PRODUCT_PARTS = {"product": None, "product-nccl-2": 2, "product-nccl-4": 4}


def in_lab(topology: str, program: Words, settings: dict[str, str], setup: Setup) -> list[Record]:
    """Gives the lines of a program that succeeded, with its data sent by RDMA."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        words = [*rdma.lab_words(topology, setup, report), "--", *program]
        with output_of(setup, words, setup.gpu_share | settings, loopback=False) as text:
            lines = json_lines(text)
        if reason := rdma.other_wire(rdma.sent_bytes(report)):
            raise PartError(reason)
    return lines


def keep_bench(lines: Sequence[Record], part: Record) -> None:
    kept = []
    for line in lines:
        if "library" in line:
            if any("without MPS" in note for note in line["notes"]):
                raise PartError(rdma.WITHOUT_MPS)
            part["libraries"] = [line["library"]["name"]]
            in_graph = bool(line["graph_replays"])
        else:
            figure = line["out_of_place"]
            keys = [key for key in ("time_us", "quiet_cpu", "wire_bytes") if figure.get(key)]
            row = {key: round(figure[key], 4) for key in keys}
            kept.append({"size": line["size"], "graph": in_graph} | row)
    part["lines"] = kept


def bench_words(setup: Setup, sizes: Sequence[int], *sections: str, first: Words = ()) -> Words:
    listed = ",".join(str(size) for size in sizes if size <= setup.most)
    if not listed:
        raise PartError("all its sizes are above --most")
    words = [*rdma.bench_words(setup), *first]
    for index, flags in enumerate(sections):
        words += ["--then"] * bool(index)
        words += f"all_reduce --out-of-place --sizes {listed} {flags}".split()
    return words


def slowly(work: Callable[[Setup, Record], None], setup: Setup, part: Record) -> None:
    part |= {"pcie_rate": SLOW_RATE, "rate": None}
    work(replace(setup, lab_rates=[f"--pcie-rate={SLOW_RATE}"]), part)


def wire(setup: Setup, part: Record) -> None:
    part["lines"] = in_lab("pair", [setup.build / "bench/connectx_speed"], {}, setup)


def share_of(size: int, topology: str) -> int:
    """What a rank sends in an all-gather, in whole vectors."""
    return size // rdma.RANKS[topology] // 16 * 16


def bare_words(topology: str, on_gpu: bool, setup: Setup, sizes: Sequence[int]) -> Words:
    flags = ["--cpu"] * (setup.cpu or not on_gpu) + ["--ring"] * (topology == "ring:4")
    return [setup.build / "bench/bare_exchange", *flags, *map(str, sizes)]


def bare(topology: str, on_gpu: bool, setup: Setup, part: Record) -> None:
    sizes = [size for size in (*rdma.DECODE, LARGEST_DECODE) if size <= setup.most]
    sizes += [share_of(size, topology) for size in sizes]
    words = bare_words(topology, on_gpu, setup, sorted(set(sizes)))
    part["lines"] = in_lab(topology, words, {}, setup)


def without_nic(ranks: int, setup: Setup, part: Record) -> None:
    flags = f"-d bfloat16 {rdma.small_flags(setup)}"
    words = bench_words(setup, PROFILED, flags, first=["-n", str(ranks)])
    with output_of(setup, words, setup.gpu_share | HOST_SLOTS) as text:
        lines = json_lines(text)
    keep_bench(lines, part)


def packed_words(packing: str, setup: Setup, sizes: Sequence[int], flags: str) -> Words:
    flags += f" --error {LOSSY_PERCENT}" if packing == "8bit" else ""
    return [*bench_words(setup, sizes, f"-d bfloat16 -w 8 {flags}"), "--data", setup.data_word]


def packed(packing: str, setup: Setup, part: Record) -> None:
    words = packed_words(packing, setup, rdma.LARGE, "--rounds 3 --batch-bytes 96M")
    part["data"] = setup.data_name
    keep_bench(in_lab("pair", words, PACKINGS[packing], setup), part)


def recorded(
    topology: str, program: Words, settings: dict[str, str], setup: Setup
) -> tuple[Record, list[list[timeline.Event]]]:
    """Gives the last line of a program, and each rank's events."""
    with tempfile.TemporaryDirectory() as folder:
        tap = setup.build / "bench/libverbs_timeline.so"
        words = ["env", f"LD_PRELOAD={tap}", f"VERBS_TIMELINE={folder}", *program]
        line = in_lab(topology, words, settings, setup)[-1]
        ranks = range(rdma.RANKS[topology])
        return line, [timeline.read(Path(folder, str(rank))) for rank in ranks]


def mean_of_ranks(stages: Sequence[timeline.Stages]) -> Record:
    return {name: round(time, 2) for name, time in timeline.mean_of(stages).items()}


def small_timelines(topology: str, setup: Setup, part: Record) -> None:
    peers = 1 if topology == "ring:4" else rdma.RANKS[topology] - 1
    flags = f"-d bfloat16 --iters {timeline.SMALL_CALLS // 4} --rounds 4" + " -G 2" * (
        not setup.cpu
    )
    part["lines"] = []
    for size in (size for size in TIMELINED if size <= setup.most):
        line, ranks = recorded(topology, bare_words(topology, True, setup, [size]), {}, setup)
        floor = [timeline.small_call(each, size, peers, size // line["halves"]) for each in ranks]
        line, ranks = recorded(topology, bench_words(setup, [size], flags), {}, setup)
        own = [
            timeline.small_call(each, size, peers, timeline.usual_length(each)) for each in ranks
        ]
        part["lines"].append(
            {"size": size, "own": mean_of_ranks(own), "bare": mean_of_ranks(floor)}
        )


def large_timelines(packing: str, setup: Setup, part: Record) -> None:
    part["lines"] = []
    for size in (size for size in (rdma.LARGE[0], rdma.LARGE[-1]) if size <= setup.most):
        words = packed_words(packing, setup, [size], f"--iters {timeline.LARGE_CALLS}")
        line, ranks = recorded("pair", words, PACKINGS[packing], setup)
        stages = mean_of_ranks([timeline.large_call(each, size) for each in ranks])
        sent = line["out_of_place"]["wire_bytes"]
        part["lines"].append({"size": size, "wire_bytes": sent, "own": stages})


def quiet(tuning: str | None, setup: Setup, part: Record) -> None:
    """The warm-ups also put enough on the wire to tell which it was."""
    flags = f"-d bfloat16 --pause {QUIET_MS} -w 500"
    # A graph's call may come at any point of a nap, so it needs more samples.
    sections = [f"{flags} --iters 9 -G 1"] * (not setup.cpu) + [f"{flags} --iters 3"]
    words = bench_words(setup, [16 * K], *sections, first=["--lib", setup.nccl] * bool(tuning))
    keep_bench(in_lab("pair", words, rdma.settings_for(tuning) if tuning else {}, setup), part)
    if tuning and not setup.cpu and part["libraries"][0].startswith("Braid"):
        del part["lines"]
        raise PartError(f"{setup.nccl} is Braid, not NCCL")


def idle(setup: Setup, part: Record) -> None:
    """Over TCP, since the emulated NIC's threads are the rank's, and heartbeats keep them busy."""
    flags = f"-d bfloat16 --pause {QUIET_MS} --iters 1 -w 0"
    words = bench_words(setup, [16 * K], flags, first=["--separate-hosts"])
    with output_of(setup, words, setup.gpu_share) as text:
        keep_bench(json_lines(text), part)


def product(limit: int | None, setup: Setup, part: Record) -> None:
    """Its lines are kept even if it then fails, since each stands by itself."""
    if setup.cpu:
        return
    settings = setup.gpu_share | rdma.settings_for("plain") | {"OMP_NUM_THREADS": "1"}
    settings |= {"NCCL_MAX_CTAS": str(limit)} if limit else {}
    with tempfile.TemporaryDirectory() as folder:
        words: list[str | Path] = [*rdma.lab_words("pair", setup, Path(folder, "report.json"))]
        words += ["--", sys.executable, "-B", ROOT / "bench/figures_product.py"]
        words += [folder, setup.nccl] if limit else [folder, setup.nccl, setup.braid]
        with output_of(setup, words, settings, loopback=False) as text:
            part["lines"] = json_lines(text)
        if reason := rdma.other_wire(rdma.sent_bytes(Path(folder, "report.json"))):
            del part["lines"]
            raise PartError(reason)


Probes = dict[str, Callable[[Setup, Record], None]]
FOR_TARGETS: Probes = {
    "wire": wire,
    **{f"bf16-{packing}": partial(packed, packing) for packing in PACKINGS},
    "bare-pair": partial(bare, "pair", True),
    "quiet": partial(quiet, None),
    **{name: partial(quiet, tuning) for name, tuning in QUIET_RIVALS.items()},
    "idle": idle,
    **{name: partial(product, limit) for name, limit in PRODUCT_PARTS.items()},
}
FOR_PROFILES: Probes = {
    **{f"nic-{each}": partial(bare, each, False) for each in rdma.TOPOLOGIES},
    **{f"bare-{each}": partial(bare, each, True) for each in rdma.TOPOLOGIES if each != "pair"},
    **{f"no-nic-{ranks}": partial(without_nic, ranks) for ranks in (2, 3, 4)},
    **{f"timeline-{each}": partial(small_timelines, each) for each in rdma.TOPOLOGIES},
    **{f"timeline-bf16-{each}": partial(large_timelines, each) for each in PACKINGS},
    "slow-wire": partial(slowly, wire),
    **{f"slow-bf16-{each}": partial(slowly, partial(packed, each)) for each in PACKINGS},
}
PARTS = FOR_TARGETS | FOR_PROFILES
