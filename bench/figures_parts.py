"""The parts of bench/figures that need no lab. Each fills in its own record as far as it gets."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
K, M = 1 << 10, 1 << 20
GRACE_SECONDS = 8  # The launchers below need up to 6 to end their own ranks.
DRAWN_DATA = "Gaussian values"
NO_TIME = "no time was left to start it"
TUNED = {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "2"}
TCP = {"NCCL_NET": "Socket"}
HOST_SLOTS = {"NCCL_P2P_DISABLE": "1"}

Record = dict[str, Any]
Words = Sequence[str | Path]


class PartError(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    build: Path
    nccl: str
    cpu: bool
    most: int
    deadline: float
    lab_rates: Sequence[str] = ()
    smoke: bool = False
    gpu_percent: int = 100
    data: Path | None = None

    @property
    def gpu_share(self) -> dict[str, str]:
        return {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(self.gpu_percent)}

    @property
    def data_name(self) -> str:
        return f"`{self.data.name}`" if self.data else DRAWN_DATA

    @property
    def data_word(self) -> str:
        """For --data. The default pattern would pack better than any model's values."""
        return str(self.data or "gaussian")

    @property
    def patience(self) -> int:
        """A factor for time limits. A rehearsal may have fewer cores than threads that spin."""
        return 10 if self.cpu else 1

    @property
    def braid(self) -> Path:
        return self.build / "libnccl.so.2"


@dataclass(frozen=True)
class Section:
    name: str
    sizes: Sequence[int]
    flags: str
    replays: int = 0
    type: str = "bfloat16"

    def words(self, setup: Setup) -> list[str]:
        sizes = ",".join(str(size) for size in self.sizes if size <= setup.most)
        graph = "" if setup.cpu else f"-G {self.replays}"
        words = f"all_reduce -d {self.type} --out-of-place --sizes {sizes} {graph}"
        return [*words.split(), *self.flags.split()]


def span(first: int, last: int, factor: int) -> list[int]:
    return [first, *span(first * factor, last, factor)] if first <= last else []


def describe_machine(cpu: bool) -> str:
    gpu = ""
    if not cpu:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
        with suppress(OSError, subprocess.SubprocessError):
            gpu = subprocess.check_output(query, text=True, timeout=10).strip()
    return f"{gpu or 'no GPU'}, {len(os.sched_getaffinity(0))} {platform.machine()} cores"


def end(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        running = [process for process in processes if process.poll() is None]
        for process in running:
            os.killpg(process.pid, number)
        deadline = time.monotonic() + GRACE_SECONDS
        for process in running:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))


def wait(processes: Sequence[subprocess.Popen[bytes]], deadline: float) -> str | None:
    while True:
        statuses = [process.poll() for process in processes]
        if any(statuses):
            return f"exit status {next(filter(None, statuses))}"
        if None not in statuses:
            return None
        if time.monotonic() > deadline:
            return "out of time"
        time.sleep(0.02)


def ends_of(log: str) -> str:
    """A cause is told early, and how the ranks ended is told last."""
    return log if len(log) <= 3000 else f"{log[:1500]}\n...\n{log[-1500:]}"


@contextmanager
def output_of(
    setup: Setup, words: Words, *each: dict[str, str], loopback: bool = True
) -> Iterator[str]:
    """Runs a process for each set of settings. Gives what they printed, and only then any fault.

    The caller's own settings are dropped, so that "default" means default.
    """
    if time.monotonic() > setup.deadline:
        raise PartError(NO_TIME)
    base = {k: v for k, v in os.environ.items() if not k.startswith(("NCCL_", "BRAID_"))}
    base |= {"BRAID_DEVICE": "cpu" if setup.cpu else "gpu"}
    base |= {"NCCL_SOCKET_IFNAME": "lo"} if loopback else {}
    base |= {"NCCL_SET_STACK_SIZE": "1"}  # docs/internals/bench.md says why.
    processes: list[subprocess.Popen[bytes]] = []
    with ExitStack() as stack:
        out, log = (stack.enter_context(tempfile.TemporaryFile("a+b")) for _ in range(2))
        try:
            for settings in each:
                process = subprocess.Popen(
                    words,
                    env=base | settings,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=log,
                    start_new_session=True,
                )
                processes.append(process)
            fault = wait(processes, setup.deadline)
        finally:
            end(processes)
        out.seek(0)
        log.seek(0)
        yield out.read().decode(errors="replace")
        if fault:
            raise PartError(f"{fault}: {ends_of(log.read().decode(errors='replace'))}")


def json_lines(text: str) -> list[Record]:
    lines = text.splitlines()
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]


def row_of(line: Record) -> list[Any]:
    """Operation, size, each library's time (Braid's first), host time, CPU share when quiet."""
    own = line["out_of_place"]
    times = [round(figure["time_us"], 2) for figure in (own, *own.get("others", ()))]
    return [line["operation"], line["size"], times, round(own["host_us"], 2), own.get("quiet_cpu")]


def bench(
    setup: Setup,
    part: Record,
    flags: Words,
    sections: Sequence[Section],
    settings: dict[str, str],
    launcher: Words = (),
) -> None:
    sections = [section for section in sections if min(section.sizes) <= setup.most]
    if not sections:
        raise PartError("all its sizes are above --most")
    words = [*launcher, setup.build / "braid", "bench", "--json-lines", "-T", "20", *flags]
    for index, section in enumerate(sections):
        words += ["--then"] * bool(index) + section.words(setup)
    part["sections"] = {}
    coming = iter(sections)
    with output_of(setup, words, settings) as text:
        for line in json_lines(text):
            if "library" in line:
                section = next(coming)
                part["sections"][section.name] = {"expected": len(section.sizes), "rows": []}
                part["libraries"] = [each["name"] for each in (line["library"], *line["others"])]
                part["without_mps"] = any("without MPS" in note for note in line["notes"])
                continue
            own = line["out_of_place"]
            # A wrong result has no time worth keeping, and the command's status tells of it.
            if not own["wrong"] and not own.get("against", {}).get("wrong"):
                part["sections"][section.name]["rows"].append(row_of(line))


def require_nccl(setup: Setup, part: Record) -> None:
    if not setup.cpu and not part["libraries"][1].startswith("NCCL"):
        part["sections"] = {}
        raise PartError(f"{setup.nccl} is {part['libraries'][1]}; give --nccl")


AGAINST_NCCL = (
    Section("graph", span(K, M, 2), "--rounds 3", replays=2),
    Section("eager", span(K, M, 2), "--rounds 3 --iters 30"),
)


def over_tcp(ranks: int, setup: Setup, part: Record) -> None:
    """A launch for each library, so that none meets another's threads. The rows are then joined."""
    flags = ["-n", str(ranks), "--separate-hosts"]
    bench(setup, part, flags, AGAINST_NCCL, TCP)
    for settings in (TCP, TCP | TUNED):
        other: Record = {}
        bench(setup, other, [*flags, "--lib", setup.nccl], AGAINST_NCCL, settings)
        part["libraries"] += other["libraries"]
        require_nccl(setup, part)
        for name, section in part["sections"].items():
            for row, peer in zip(section["rows"], other["sections"][name]["rows"], strict=True):
                row[2] += peer[2]


def copied(setup: Setup, part: Record) -> None:
    section = Section("graph", span(K, 64 * K, 2), "--iters 100 --rounds 5", replays=3)
    bench(setup, part, ["-n", "2"], [section], HOST_SLOTS | {"BRAID_SHM_DIRECT": "0"})


def shared(setup: Setup, part: Record) -> None:
    sections = [
        Section("host", [16 * K], "--iters 40 --rounds 51"),
        Section("largest", [256 * M], "--iters 5 -w 1"),
    ]
    bench(setup, part, ["-n", "2"], sections, HOST_SLOTS)


def deterministic(setup: Setup, part: Record) -> None:
    flags = ["-n", "4", "--separate-hosts", "--against", str(setup.braid)]
    section = Section("graph", span(K, 64 * M, 16), "--rounds 3 --batch-bytes 16M", replays=2)
    bench(setup, part, [*flags, "--with", "BRAID_DETERMINISTIC=1"], [section], TCP)


def against_mpi(tcp: bool, setup: Setup, part: Record) -> None:
    if not (mpirun := shutil.which("mpirun")):
        raise PartError("there is no mpirun")
    # Unbound, since mpirun would otherwise keep all of a rank's threads on one core.
    options = "--allow-run-as-root --oversubscribe --bind-to none -n 2 --mca pml ob1 --mca btl"
    wire = "self,tcp --mca btl_tcp_if_include lo" if tcp else "self,vader"
    launcher = [mpirun, *options.split(), *wire.split()]
    # The adapter must find the libmpi that belongs to this mpirun.
    folders = [str(Path(mpirun).resolve().parents[1] / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    settings = {"LD_LIBRARY_PATH": ":".join(filter(None, folders))} | (TCP if tcp else {})
    section = Section(
        "eager", span(K, 64 * M, 4), "--rounds 3 --iters 200 --batch-bytes 32M", type="float"
    )
    in_host_memory = Setup(setup.build, setup.nccl, True, setup.most, setup.deadline)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--id-file", f"{folder}/id", "--against", f"{setup.build}/bench/libover_mpi.so"]
        bench(
            in_host_memory, part, flags + ["--separate-hosts"] * tcp, [section], settings, launcher
        )


def floors(setup: Setup, part: Record) -> None:
    with output_of(setup, [setup.build / "bench/floors"], {}) as text:
        part["lines"] = json_lines(text)


def pytorch(setup: Setup, part: Record) -> None:
    each = [
        TCP | TUNED | {"RANK": str(rank), "NCCL_HOSTID": f"host-{rank}", "OMP_NUM_THREADS": "1"}
        for rank in range(4)
    ]
    with tempfile.TemporaryDirectory() as folder:
        script = ROOT / "bench/figures_torch.py"
        words = [sys.executable, str(script), folder, str(setup.braid), setup.nccl]
        with output_of(setup, words + ["--cpu"] * setup.cpu, *each) as text:
            part["lines"] = json_lines(text)


def packing(setup: Setup, part: Record) -> None:
    with output_of(setup, [setup.build / "bench/pack_speed"], {}) as text:
        part["lines"] = json_lines(text)


def fused(settings: dict[str, str], setup: Setup, part: Record) -> None:
    each = [
        settings | {"RANK": str(rank), "NCCL_HOSTID": f"host-{rank if settings == TCP else 0}"}
        for rank in range(2)
    ]
    with tempfile.TemporaryDirectory() as folder:
        words = [setup.build / "bench/fused_speed", setup.braid, Path(folder, "id")]
        with output_of(setup, words, *each) as text:
            part["lines"] = json_lines(text)


def fused_decode(setup: Setup, part: Record) -> None:
    words = [sys.executable, str(ROOT / "examples/decode/compare.py"), "--json", "--fused"]
    with output_of(setup, [*words, "--build", setup.build], {}) as text:
        part["lines"] = [json.loads(text)["braid"]] if text else []


def near(ranks: int, setup: Setup, part: Record) -> None:
    flags = ["-n", str(ranks), "--against", str(setup.braid), "--with", "NCCL_P2P_DISABLE=1"]
    section = Section("graph", span(K, 64 * M, 16), "--rounds 3 --batch-bytes 128M", replays=2)
    bench(setup, part, flags, [section], {})


# Each with the seconds after which it is ended. The short ones come first.
PARTS: dict[str, tuple[Callable[[Setup, Record], None], float]] = {
    "floors": (floors, 20),
    "copied": (copied, 20),
    "shared": (shared, 20),
    "deterministic": (deterministic, 25),
    "packing": (packing, 15),
    "fused-near": (partial(fused, {}), 15),
    "fused-shm": (partial(fused, HOST_SLOTS), 15),
    "fused-tcp": (partial(fused, TCP), 15),
    **{f"near{n}": (partial(near, n), 20) for n in (2, 4)},
    "mpi-shm": (partial(against_mpi, False), 20),
    "mpi-tcp": (partial(against_mpi, True), 20),
    **{f"tcp{n}": (partial(over_tcp, n), 30) for n in (2, 3, 4)},
    "pytorch": (pytorch, 45),
    "fused-decode": (fused_decode, 60),
}
