"""The parts of bench/figures on the lab's emulated RDMA: Braid, and NCCL under each tuning.

Every run is a launch of its own, so no library meets another's threads, and one that fails loses
no other. The runs that matter most come first, and those most likely to hang come last.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from figures_parts import K, M, PartError, Record, Setup, json_lines, output_of, span
from nccl_tunings import NCCL_SETTINGS, settings_of

TOPOLOGIES = ("pair", "switch:3", "switch:4", "ring:4")
PARTS = {f"rdma-{topology}": topology for topology in TOPOLOGIES}
RUN_SECONDS = 15
STALL_SECONDS = 8
SMALL, LARGE = span(K, M, 2), [4 * M, 16 * M, 32 * M]
# That of Qwen3-30B-A3B, which has experts and so can take every kind of step.
SHAPE = "--layers 48 --hidden 2048 --vocab 151936 --experts 128 --top-k 8"
STEPS = "tensor_parallel,pipeline_parallel,expert_parallel"
LAB_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "enP7s7",
    "NCCL_IB_HCA": "=rocep1s0f0,roceP2p1s0f0",
    "NCCL_DEBUG": "WARN",
}
MANAGEMENT_RATE = "10G"  # A Spark's.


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


def sections_of(launch: Launch, setup: Setup) -> list[str]:
    def all_reduce(sizes: Sequence[int], flags: str) -> list[str]:
        listed = ",".join(str(size) for size in sizes if size <= setup.most)
        return [f"all_reduce -d bfloat16 --out-of-place --sizes {listed} {flags}"] * bool(listed)

    rounds = "--rounds 1" if setup.smoke else "--rounds 3"
    graph = "" if setup.cpu else "-G 2"
    small = all_reduce(SMALL, f"{rounds} {graph} --batch-bytes 8M")
    large = all_reduce(LARGE, f"{rounds} -w 1 --batch-bytes 48M")
    batches = "1,32" if setup.most >= M else "1"
    decode = [f"{STEPS} {SHAPE} --decode {batches} -w 1 --iters {1 if setup.smoke else 5}"]
    prompt = min(512, max(2, setup.most // (16 * K)))
    prefill = [f"{STEPS} {SHAPE} --prefill {prompt} -w 1 --iters {1 if setup.smoke else 3}"]
    if not launch.has_large_calls:
        large = prefill = []
    return small + large + (decode + prefill) * launch.has_steps


def words_of(launch: Launch, setup: Setup, report: Path) -> list[str]:
    braid = str(setup.build / "braid")
    words = [braid, "lab", launch.topology, "--rdma", "--report", str(report), *setup.lab_rates]
    words += ["--timeout", str(RUN_SECONDS * setup.patience)]
    # On a ring, NCCL tells a node's two neighbours apart by their subnets.
    words += ["--addresses", "24" if launch.topology == "ring:4" else "planes"]
    if "sockets" in launch.tuning:
        words += ["--management-rate", MANAGEMENT_RATE]
    words += ["--", braid, "bench", "--json-lines", "-T", str(STALL_SECONDS * setup.patience)]
    words += ["--lib", launch.nccl] if launch.nccl else []
    return words + " --then ".join(sections_of(launch, setup)).split()


def keep_line(line: Record, run: Record) -> None:
    """A wrong result has no time worth keeping, and the command's status tells of it."""
    if "library" in line:
        run["library"] = line["library"]["name"]
        run["without_mps"] = any("without MPS" in note for note in line["notes"])
    elif "batch" in line and not line["wrong"]:
        name = f"{line['operation']} {line['batch']} {line['tokens']}"
        run["steps"][name] = round(line["time_us"], 1)
    elif "out_of_place" in line and not line["out_of_place"]["wrong"]:
        run["all_reduce"][str(line["size"])] = round(line["out_of_place"]["time_us"], 2)


def sent_bytes(report: Path) -> Record:
    """By RDMA for each of node 0's halves, and by IP for all its devices."""
    devices = json.loads(report.read_text())["nodes"][0]["devices"]
    halves = [device["rdma"]["tx_bytes"] for device in devices if device["kind"] == "half"]
    return {"rdma": halves, "ip": sum(device["tx_bytes"] for device in devices)}


def reason_to_discard(launch: Launch, setup: Setup, run: Record) -> str | None:
    """Times that are not of the library and the wire that they would stand for."""
    if run.get("without_mps"):
        return "the ranks took turns on the GPU, without MPS"
    if launch.nccl and not setup.cpu and run.get("library", "").startswith("Braid"):
        return f"{launch.nccl} is Braid, not NCCL"
    if not run["all_reduce"] or "sockets" in launch.tuning:
        return None
    if not (sent := run.get("sent")):
        return "the lab gave no report, so the wire is unknown"
    if sum(sent["rdma"]) < 10 * sent["ip"]:
        return f"it sent {sum(sent['rdma'])} bytes by RDMA and {sent['ip']} by IP"
    return None


def measure(launch: Launch, setup: Setup, run: Record) -> None:
    settings = {}
    run |= {"tuning": launch.tuning if launch.nccl else None, "all_reduce": {}, "steps": {}}
    if launch.nccl:
        settings = NCCL_SETTINGS | LAB_SETTINGS | settings_of(launch.tuning)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        with output_of(setup, words_of(launch, setup, report), settings, loopback=False) as text:
            for line in json_lines(text):
                keep_line(line, run)
            if report.exists() and report.stat().st_size:
                run["sent"] = sent_bytes(report)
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
