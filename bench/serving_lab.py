"""A `braid lab` cluster that runs one job, and is controlled from outside.

A lab's network, processes and cables can be reached only from inside it. So this file is also the
lab's command: it starts the job on node 0, and then serves requests that come on its stdin.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any

COMMAND_SECONDS = 20
ENDING_SECONDS = 15


class Fault(Exception):
    """Something that was tried did not work. The message says what."""


@dataclass(frozen=True)
class Traffic:
    """Bytes that have arrived."""

    rdma: int
    ip: int

    def __sub__(self, earlier: "Traffic") -> "Traffic":
        return Traffic(self.rdma - earlier.rdma, self.ip - earlier.ip)

    def __str__(self) -> str:
        return f"{self.rdma / 1e6:.1f} MB by RDMA and {self.ip / 1e6:.1f} MB by IP"


class Lab:
    """Any thread may call it. The job ends with `close`, or when this process does."""

    def __init__(
        self, lab: Sequence[str], job: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> None:
        self.lock = threading.Lock()
        self.channel, inner = Pipe()
        with inner, log.open("a") as output:
            self.process = subprocess.Popen(
                [*lab, "--ranks", "0", "--", sys.executable, __file__, *job],
                env=environment,
                stdin=inner.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _ask(self, request: str, argument: object = None) -> Any:
        try:
            with self.lock:
                self.channel.send((request, argument))
                return recv_handle(self.channel) if request == "socket" else self.channel.recv()
        except (EOFError, OSError) as error:
            raise Fault("its lab has ended") from error

    def socket(self) -> socket.socket:
        """A TCP socket of node 0's network."""
        return socket.socket(fileno=self._ask("socket"))

    def run(self, *command: str) -> subprocess.CompletedProcess[str]:
        done: subprocess.CompletedProcess[str] = self._ask("run", command)
        return done

    def control(self, *words: str) -> str:
        """Runs `braid lab WORDS`, such as `cut 0.0`."""
        done = self.run("braid", "lab", *words)
        if done.returncode:
            raise Fault(f"`braid lab {' '.join(words)}` failed: {done.stderr.strip()}")
        return done.stdout

    def traffic(self, cable: str | None = None) -> Traffic:
        """So far: in the whole lab, or through the cable in that NODE.PORT."""
        devices = [
            device
            for node in json.loads(self.control("report"))["nodes"]
            for device in node["devices"]
            if not cable or cable in (device["cable"], f"{node['node']}.{device['port']}")
        ]
        rdma = sum(device["rdma"]["rx_bytes"] for device in devices if device["kind"] == "half")
        return Traffic(rdma, sum(device["rx_bytes"] for device in devices))

    def confine(self, cores: Collection[int]) -> None:
        """Lets every thread in the lab run on those cores alone."""
        self._ask("confine", cores)

    def close(self) -> None:
        with self.lock:
            self.channel.close()

    def wait(self) -> None:
        try:
            self.process.wait(ENDING_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def answer(channel: Connection) -> None:
    request, argument = channel.recv()
    if request == "socket":
        with socket.socket() as made:
            send_handle(channel, made.fileno(), 0)
    elif request == "run":
        command = ["timeout", str(COMMAND_SECONDS), *argument]
        channel.send(
            subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
            )
        )
    else:
        # The lab's /proc has only its own processes.
        for thread in Path("/proc").glob("[0-9]*/task/*"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), argument)
        channel.send(None)


def attend(command: Sequence[str]) -> int:
    channel = Connection(sys.stdin.fileno())
    job = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        while job.poll() is None:
            if channel.poll(0.2):
                answer(channel)
    except (EOFError, ConnectionError):
        job.terminate()
        job.wait()
        return 0
    return job.returncode


if __name__ == "__main__":
    sys.exit(attend(sys.argv[1:]))
