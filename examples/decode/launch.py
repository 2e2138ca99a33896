"""Starts ranks on this machine. Unlike torchrun, it can give each rank its own NCCL_HOSTID."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

Settings = Mapping[str, str]

# At this level both libraries say who they are and which wire they use, at start-up only.
COMMON_SETTINGS = {
    "NCCL_DEBUG": "INFO",
    "NCCL_SET_STACK_SIZE": "1",  # Else NCCL can hang where ranks share a GPU.
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
BRAID_BANNER = re.compile(r"Braid \S+ stands in for NCCL in this process")
GRACE_SECONDS = 3
SHOWN_LINES = 80


@dataclass(frozen=True)
class Outcome:
    outputs: list[str]
    fault: str | None

    def transcript(self) -> str:
        return "".join(
            f"\n--- process {index} ---\n" + "\n".join(output.splitlines()[-SHOWN_LINES:])
            for index, output in enumerate(self.outputs)
        )


def preload(build: Path) -> Settings:
    library = build.resolve() / "libnccl.so.2"
    if not library.is_file():
        raise ValueError(f"{library} does not exist; run make first")
    if re.search(r"[\s:]", str(library)):
        raise ValueError(f"LD_PRELOAD cannot name a path with a space or a colon: {library}")
    # The package `braid` of this source tree, which goes with that library.
    folders = [str(Path(__file__).resolve().parents[2] / "python"), os.environ.get("PYTHONPATH")]
    return {"LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def _wait(processes: Sequence[subprocess.Popen[bytes]], seconds: float) -> str | None:
    """Returns when all have succeeded, one has failed, or the time is up; then says which."""
    deadline = time.monotonic() + seconds
    while True:
        statuses = [process.poll() for process in processes]
        for index, status in enumerate(statuses):
            if status:
                return f"process {index} ended with status {status}"
        if None not in statuses:
            return None
        if time.monotonic() > deadline:
            return f"not finished after {seconds:g} s"
        time.sleep(0.05)


def _end(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    # SIGTERM comes first because torchrun must pass it on: its workers are in other groups.
    for number in (signal.SIGTERM, signal.SIGKILL):
        running = [process for process in processes if process.poll() is None]
        for process in running:
            os.killpg(process.pid, number)
        deadline = time.monotonic() + GRACE_SECONDS
        for process in running:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))


def run_python(arguments: Sequence[str], each: Sequence[Settings], seconds: float) -> Outcome:
    """Runs one Python process for each set of settings, and leaves none behind.

    The caller's own NCCL settings are dropped, so that "default" means default.
    """
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("NCCL_")}
    processes: list[subprocess.Popen[bytes]] = []
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in each]
        try:
            for settings, log in zip(each, logs, strict=True):
                process = subprocess.Popen(
                    [sys.executable, *arguments],
                    env={**inherited, **COMMON_SETTINGS, **settings},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                processes.append(process)
            fault = _wait(processes, seconds)
        finally:
            _end(processes)
        for log in logs:
            log.seek(0)
        return Outcome([log.read().decode(errors="replace") for log in logs], fault)


def run_ranks(
    arguments: Sequence[str], ranks: int, settings: Settings, *, tcp: bool, seconds: float
) -> Outcome:
    """Runs a script that takes `--store FILE`. With `tcp`, each rank counts as its own host."""
    each = []
    for rank in range(ranks):
        own = {**settings, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
        if tcp:
            own |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_NET": "Socket"}
        each.append(own)
    with tempfile.TemporaryDirectory() as folder:
        return run_python([*arguments, "--store", f"{folder}/store"], each, seconds)


def exit_on_sigterm() -> None:
    """Lets `run_python` end its processes when this one is told to stop."""
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
