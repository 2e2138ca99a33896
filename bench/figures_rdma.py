"""The parts of bench/figures on the lab's emulated RDMA: Braid, and NCCL under each tuning.

Every run is a launch of its own, so no library meets another's threads, and one that fails loses
no other. The runs that matter most come first, and those most likely to hang come last.
"""

import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from figures_parts import K, M, PartError, Record, Setup, json_lines, output_of, span
from nccl_tunings import NCCL_SETTINGS, settings_of

RANKS = {"pair": 2, "switch:3": 3, "switch:4": 4, "ring:4": 4}
TOPOLOGIES = tuple(RANKS)
PARTS = {f"rdma-{topology}": topology for topology in TOPOLOGIES}
RUN_SECONDS = 40
STALL_SECONDS = 8
SMALL, LARGE = span(K, M, 2), [4 * M, 16 * M, 32 * M]
DECODE_OPERATIONS, DECODE = ("all_reduce", "all_gather"), span(K, 64 * K, 2)
GAP_US, GAPPED = 50, span(K, 64 * K, 4)
OTHER_OPERATIONS = (
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "sendrecv",
    "alltoall",
    "gather",
    "scatter",
)
OTHER_SMALL, OTHER_LARGE = [16 * K, 256 * K, M], [16 * M]
WITH_OTHERS = ("pair", "switch:4")
# That of Qwen3-30B-A3B, which has experts and so can take every kind of step.
HIDDEN, VOCABULARY = 2048, 151936
SHAPE = f"--layers 48 --hidden {HIDDEN} --vocab {VOCABULARY} --experts 128 --top-k 8"
STEPS = "tensor_parallel,pipeline_parallel,expert_parallel"
LAB_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "enP7s7",
    "NCCL_IB_HCA": "=rocep1s0f0,roceP2p1s0f0",
    "NCCL_DEBUG": "WARN",
}
MANAGEMENT_RATE = "10G"  # A Spark's.
WITHOUT_MPS = "the ranks took turns on the GPU, without MPS"


@dataclass(frozen=True)
class Launch:
    topology: str
    nccl: str | None = None
    tuning: str = "plain"

    @property
    def has_large_calls(self) -> bool:
        """They take most of the time. One half cannot win there, and `plain` is as `unmixed`."""
        return not self.nccl or self.tuning in ("unmixed", "unmixed+simple", "unmixed+ring")

    @property
    def has_steps(self) -> bool:
        return self.topology != "switch:3"

    @property
    def has_other_operations(self) -> bool:
        wanted = self.has_large_calls or self.tuning == "unmixed+lean"
        return wanted and self.topology in WITH_OTHERS

    @property
    def turn(self) -> int:
        """0 for the runs that every figure needs, and 2 for those that seldom change one."""
        if not self.nccl or self.tuning == "unmixed":
            return 0
        return 1 if self.tuning in ("unmixed+lean", "unmixed+simple") else 2

    def __str__(self) -> str:
        return f"{self.topology}, " + (f"{self.nccl}, {self.tuning}" if self.nccl else "Braid")


def launches(topologies: Sequence[str], nccl: str, second: str | None) -> Iterator[Launch]:
    meshes = [topology for topology in topologies if topology != "ring:4"]
    for topology in topologies:
        yield Launch(topology)
        if topology in meshes:
            yield Launch(topology, nccl, "unmixed")
    for tuning in ("unmixed+lean", "unmixed+simple", "unmixed+one-half", "plain"):
        yield from (Launch(topology, nccl, tuning) for topology in meshes)
    if "ring:4" in topologies:
        yield Launch("ring:4", nccl, "unmixed+sockets")
    for tuning in ("unmixed", "unmixed+lean") if second else ():
        yield from (Launch(each, second, tuning) for each in meshes if each != "switch:3")
    for library in (second, nccl) if "ring:4" in topologies else ():
        if library:
            yield Launch("ring:4", library, "unmixed+ring")


def smoke_launches(nccl: str, second: str | None) -> Iterator[Launch]:
    yield from (Launch("pair"), Launch("pair", nccl, "unmixed"), Launch("ring:4"))
    yield Launch("switch:4", nccl, "unmixed+lean")
    if second:
        yield from (Launch("pair", second, "unmixed"), Launch("ring:4", second, "unmixed+ring"))


def small_flags(setup: Setup) -> str:
    rounds = "--rounds 1" if setup.smoke else "--rounds 3"
    return f"{rounds} --batch-bytes 8M" + ("" if setup.cpu else " --iters 50 -G 2")


def sections_of(launch: Launch, setup: Setup) -> list[str]:
    """A run that fails keeps the sections before, so those that matter most come first."""

    def calls(operations: Sequence[str], sizes: Sequence[int], flags: str) -> list[str]:
        listed = ",".join(str(size) for size in sizes if size <= setup.most)
        words = f"{','.join(operations)} -d bfloat16 --out-of-place --sizes {listed} {flags}"
        return [words] * bool(listed)

    def steps(batches: str, iterations: int) -> list[str]:
        words = f"{STEPS} {SHAPE} {batches} -w 1 --iters {1 if setup.smoke else iterations}"
        return [words] * launch.has_steps

    small = small_flags(setup)
    large = f"--rounds {1 if setup.smoke else 3} -w 1 --batch-bytes 48M"
    sections = calls(["all_reduce"], SMALL, small) + calls(["all_gather"], DECODE, small)
    sections += calls(["all_reduce"], LARGE, large) * launch.has_large_calls
    sections += steps(f"--decode {'1,32' if setup.most >= M else '1'}", 5)
    prompt = min(512, max(2, setup.most // (16 * K)))
    sections += steps(f"--prefill {prompt}", 3) * launch.has_large_calls
    sections += calls(DECODE_OPERATIONS, GAPPED, f"{small} --gap {GAP_US}")
    if launch.has_other_operations:
        # The slowest rank's time: a root is done as soon as its library's buffers hold the rest.
        sections += calls(OTHER_OPERATIONS, OTHER_SMALL, f"{small} --iters 20 -a 3")
        sections += calls(OTHER_OPERATIONS, OTHER_LARGE, f"{large} -a 3") * launch.has_large_calls
    return sections


def settings_for(tuning: str) -> dict[str, str]:
    return NCCL_SETTINGS | LAB_SETTINGS | settings_of(tuning)


def lab_words(topology: str, setup: Setup, report: Path) -> list[str]:
    words = [str(setup.build / "braid"), "lab", topology, "--rdma", "--report", str(report)]
    words += [*setup.lab_rates, "--timeout", str(RUN_SECONDS * setup.patience)]
    # On a ring, NCCL tells a node's two neighbours apart by their subnets.
    return [*words, "--addresses", "24" if topology == "ring:4" else "planes"]


def bench_words(setup: Setup) -> list[str]:
    limit = STALL_SECONDS * setup.patience
    return [str(setup.build / "braid"), "bench", "--json-lines", "-T", str(limit)]


def words_of(launch: Launch, setup: Setup, report: Path) -> list[str]:
    words = lab_words(launch.topology, setup, report)
    if "sockets" in launch.tuning:
        words += ["--management-rate", MANAGEMENT_RATE]
    words += ["--", *bench_words(setup)]
    words += ["--lib", launch.nccl] if launch.nccl else []
    for index, section in enumerate(sections_of(launch, setup)):
        words += ["--then"] * bool(index) + section.split() + ["--data", setup.data_word]
    return words


def keep_packed_share(figure: Record, key: str, run: Record) -> None:
    payload = figure.get("payload_bytes")
    if payload and figure["wire_bytes"] < 0.99 * payload:
        run["packed"][key] = round(figure["wire_bytes"] / payload, 3)


def keep_lines(lines: Iterable[Record], run: Record) -> None:
    """A wrong result has no time worth keeping, and the command's status tells of it."""
    for line in lines:
        if "library" in line:
            run["library"] = line["library"]["name"]
            run["without_mps"] = any("without MPS" in note for note in line["notes"])
            run["multiprocessors"] = line["multiprocessors"]
            kind = "gapped" if line["gap_us"] else "calls"
        elif "batch" in line and not line["wrong"]:
            name = f"{line['operation']} {line['batch']} {line['tokens']}"
            run["steps"][name] = round(line["time_us"], 1)
            if not run["tuning"]:
                run["step_sizes"][name] = [line["calls"], line["size"]]
        elif "out_of_place" in line and not line["out_of_place"]["wrong"]:
            time = round(line["out_of_place"]["time_us"], 2) or 0.01
            size = 1 << round(math.log2(line["size"]))  # Three ranks' shares are rounded down.
            keep_packed_share(line["out_of_place"], f"{line['operation']} {size}", run)
            if (line["operation"], kind) == ("all_reduce", "calls"):
                run["all_reduce"][str(size)] = time
            else:
                run[kind].setdefault(f"{line['operation']} {size}", time)


def sent_bytes(report: Path) -> Record:
    """By RDMA for each of node 0's halves, and by IP for all its devices."""
    devices = json.loads(report.read_text())["nodes"][0]["devices"]
    halves = [device["rdma"]["tx_bytes"] for device in devices if device["kind"] == "half"]
    return {"rdma": halves, "ip": sum(device["tx_bytes"] for device in devices)}


def copy_rate(report: Path) -> float | None:
    """Bytes a microsecond that a node's two NIC threads would copy, if they never rested."""
    nodes = json.loads(report.read_text())["nodes"]
    halves = [each["rdma"] for node in nodes for each in node["devices"] if each["kind"] == "half"]
    time = sum(half["copying_ns"] for half in halves) / 1e3
    return round(2 * sum(half["copied_bytes"] for half in halves) / time) if time else None


def other_wire(sent: Record) -> str | None:
    if sum(sent["rdma"]) < 10 * sent["ip"]:
        return f"it sent {sum(sent['rdma'])} bytes by RDMA and {sent['ip']} by IP"
    return None


def reason_to_discard(launch: Launch, setup: Setup, run: Record) -> str | None:
    """Times that are not of the library and the wire that they would stand for."""
    if run.get("without_mps"):
        return WITHOUT_MPS
    if launch.nccl and not setup.cpu and run.get("library", "").startswith("Braid"):
        return f"{launch.nccl} is Braid, not NCCL"
    if not run["all_reduce"] or "sockets" in launch.tuning:
        return None
    if not (sent := run.get("sent")):
        return "the lab gave no report, so the wire is unknown"
    return other_wire(sent)


def measure(launch: Launch, setup: Setup, run: Record) -> None:
    settings = setup.gpu_share | (settings_for(launch.tuning) if launch.nccl else {})
    run["tuning"] = launch.tuning if launch.nccl else None
    run |= {kind: {} for kind in ("all_reduce", "calls", "gapped", "steps", "step_sizes", "packed")}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        with output_of(setup, words_of(launch, setup, report), settings, loopback=False) as text:
            keep_lines(json_lines(text), run)
            if report.exists() and report.stat().st_size:
                run["sent"], run["copy_rate"] = sent_bytes(report), copy_rate(report)
            if reason := reason_to_discard(launch, setup, run):
                run["discarded"] = reason
    if reason:
        raise PartError(reason)


def fault_of(topology: str, runs: Sequence[Record]) -> str | None:
    """NCCL may fail under some tunings, and on a ring under all."""
    rivals = [run for run in runs if run["tuning"]]
    if any("fault" in run for run in runs if not run["tuning"]):
        return "Braid's run failed"
    if rivals and topology != "ring:4" and all("fault" in run for run in rivals):
        return "every run of NCCL failed"
    return None
