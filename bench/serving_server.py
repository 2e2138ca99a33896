"""vLLM servers, started as an owner starts them: by `braid run`, with a rank on each node.

Each server has an RDMA lab of its own. All their ranks share this machine's GPU and cores.
"""

import argparse
import os
import re
import shlex
import subprocess
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nccl_tunings import NCCL_SETTINGS, settings_of
from serving_client import HOST, PORT, Client
from serving_lab import Fault, Lab, Traffic
from serving_models import Model

ROOT = Path(__file__).resolve().parents[1]
BEGAN = time.monotonic()
SHELL = "braid lab exec"
CACHE_BYTES = 10**9  # Of keys and values, on all of a server's ranks together.
LINES_SHOWN = 8

FLAGS = [
    # CUDA graphs, but not torch.compile: with it, two runs on NCCL differ from each other.
    '--compilation-config={"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}',
    "--attention-backend=TRITON_ATTN",
    "--max-num-seqs=64",
    "--max-num-batched-tokens=2048",
    "--gpu-memory-utilization=0.03",  # What must be free. The other servers need the rest.
    "--no-enable-prefix-caching",
    "--disable-uvicorn-access-log",
    f"--host={HOST}",
    f"--port={PORT}",
]
PLACE = ["--nnodes={nodes}", "--node-rank={rank}", "--master-addr={master}", "--master-port={port}"]
SETTINGS = {
    "NCCL_DEBUG": "INFO",  # Both libraries then say who they are, at start-up only.
    "RES_OPTIONS": "attempts:0",  # A lab has no name server, and PyTorch would wait for one.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "VLLM_USE_DEEP_GEMM": "0",  # This and the next compile for minutes.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # A GB10 has no such path.
}

READY = {
    "Braid": r"braid INFO: rank \d+ of \d+.* is ready, with buffers in GPU memory",
    "NCCL": r"NCCL INFO .*Init COMPLETE",
}
TELLING = re.compile(r" [\w.]*Error: | error: |NCCL WARN |braid warning: ")
VERSION = {"Braid": r"Braid (\S+) stands in for NCCL", "NCCL": r"NCCL version (\d[\d.]*)"}


def say(text: str) -> None:
    print(f"{time.monotonic() - BEGAN:4.0f} s  {text}\n", end="", flush=True)


@dataclass(frozen=True)
class Shape:
    model: Model
    tensor: int = 1
    pipeline: int = 1

    @property
    def nodes(self) -> int:
        return self.tensor * self.pipeline

    @property
    def name(self) -> str:
        across = f"{'ep' if self.model.experts else 'tp'}{self.tensor}"
        along = f"pp{self.pipeline}"
        return across if self.pipeline == 1 else along if self.tensor == 1 else across + along

    def flags(self) -> list[str]:
        return [
            f"--tensor-parallel-size={self.tensor}",
            f"--pipeline-parallel-size={self.pipeline}",
            f"--kv-cache-memory-bytes={CACHE_BYTES // self.nodes}",
            *(["--enable-expert-parallel"] if self.model.experts else []),
            *(PLACE if self.nodes > 1 else []),
        ]


@dataclass(frozen=True)
class Recipe:
    shape: Shape
    topology: str
    tuning: str | None = None  # NCCL's. Braid takes no setting.

    @property
    def library(self) -> str:
        return "NCCL" if self.tuning else "Braid"

    @property
    def name(self) -> str:
        words = (self.shape.name, self.library.lower(), self.topology.replace(":", ""), self.tuning)
        return "-".join(filter(None, words))


def on_braid(shape: Shape) -> Recipe:
    return Recipe(shape, "pair" if shape.nodes <= 2 else f"ring:{shape.nodes}")


def on_nccl(shape: Shape, tuning: str) -> Recipe:
    """NCCL cannot join nodes that share no cable, so it gets a switch in place of a ring."""
    return Recipe(shape, "pair" if shape.nodes <= 2 else f"switch:{shape.nodes}", tuning)


def lab_command(recipe: Recipe, options: argparse.Namespace) -> list[str]:
    command = [str(options.build / "braid"), "lab", recipe.topology, "--rdma"]
    # NCCL gets the cluster as its guides ask: a subnet for each half, and no ARP for a twin.
    command += ["--addresses", "planes"] if recipe.tuning else ["--twin-arp"]
    command += ["--rate", options.rate] if options.rate else []
    command += ["--pcie-rate", options.pcie_rate] if options.pcie_rate else []
    return command


def hosts_of(shape: Shape) -> list[str]:
    """Every other stage runs backwards, so that on a ring each rank's next stage is a neighbour."""
    hosts: list[str] = []
    for stage in range(shape.pipeline):
        names = [f"node{stage * shape.tensor + rank}" for rank in range(shape.tensor)]
        hosts += reversed(names) if stage % 2 else names
    return ["--hosts", ",".join(hosts), "--rsh", SHELL]


def job_command(recipe: Recipe, options: argparse.Namespace) -> list[str]:
    shape, settings = recipe.shape, SETTINGS
    command = ["braid", "run", *hosts_of(shape), "--fill", "--worker-arg=--headless"]
    # vLLM's own messages take the lab's management network, which outlives a pulled cable.
    command += ["--network", "enP7s7"]
    if recipe.tuning:
        command += [f"--nccl={options.nccl}" if options.nccl else "--nccl"]
        settings = settings | NCCL_SETTINGS | settings_of(recipe.tuning)
    for name, text in settings.items():
        command += ["-e", f"{name}={text}"]
    serve = ["vllm", "serve", str(shape.model.folder(options.cache)), *FLAGS, *shape.flags()]
    return [*command, "--", *serve, *options.vllm_arg]


class Server:
    def __init__(self, recipe: Recipe, options: argparse.Namespace, mps: str) -> None:
        self.recipe, self.name, self.began = recipe, recipe.name, time.monotonic()
        self.log: Path = options.logs / f"{self.name}.log"
        self.vllm = ""  # Its version, once it serves.
        lab, job = lab_command(recipe, options), job_command(recipe, options)
        self.log.write_text(f"$ {shlex.join(lab)}\n$ {shlex.join(job)}\n")
        # The caller's settings of NCCL would make "plain" mean something else.
        inherited = {name: text for name, text in os.environ.items() if name[:5] != "NCCL_"}
        inherited |= {"CUDA_MPS_PIPE_DIRECTORY": mps} if mps else {}
        self.lab = Lab(lab, job, inherited, self.log)
        self.client = Client(self.lab, options.patience)

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def await_start(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.vllm:
            with suppress(Fault):
                self.vllm = self.client.version()
                say(f"{self.name} serves, on vLLM {self.vllm}")
                return
            if self.lab.process.poll() is not None:
                raise Fault(f"{self.name} ended before it served")
            if time.monotonic() > deadline:
                raise Fault(f"{self.name} is not serving after {deadline - self.began:.0f} s")
            time.sleep(0.5)

    def library(self) -> str:
        """The name and version of the library. Every rank must have used that one, and no other."""
        output, meant = self.output(), self.recipe.library
        for node in range(self.recipe.shape.nodes):
            if not re.search(rf"node{node}:\d+.* {READY[meant]}", output):
                raise Fault(f"{self.name}: {meant} has reported no communicator on node{node}")
        other = "braid" if meant == "NCCL" else "NCCL"
        if f" {other} INFO" in output:
            raise Fault(f"{self.name} has run {other} too")
        version = re.search(VERSION[meant], output)
        return f"{meant} {version[1]}" if version else meant

    def expect_rdma(self, traffic: Traffic, tokens: int) -> None:
        """`traffic` was sent for that many tokens. IP has to carry vLLM's own messages."""
        if traffic.rdma < self.least_bytes(tokens) or traffic.ip > traffic.rdma / 20:
            raise Fault(f"{self.name} sent {traffic} for {tokens} tokens")

    def least_bytes(self, tokens: int) -> int:
        """No algorithm sends less: a bf16 vector for each stage, and for each of a layer's sums."""
        shape = self.recipe.shape
        vectors = shape.pipeline - 1 + 2 * shape.model.layers * (shape.tensor - 1)
        return tokens * vectors * 2 * shape.model.hidden

    def confine(self, cores: Collection[int]) -> None:
        with suppress(Fault):  # A server that has ended takes no core.
            self.lab.confine(cores)

    def explain(self) -> list[str]:
        """After a fault: adds the lab's state to the log, and returns the lines worth reading."""
        lines = self.output().splitlines()[2:]
        telling = [line for line in lines if TELLING.search(line)]
        shown = list(dict.fromkeys(telling))[:LINES_SHOWN] or lines[-LINES_SHOWN:]
        with suppress(Fault), self.log.open("a") as log:
            log.write(self.lab.control("report"))
            log.write(self.lab.run("braid", "top", "--once", *hosts_of(self.recipe.shape)).stdout)
        return [f"        {self.log}:", *(f"          {line[:240]}" for line in shown)]


@contextmanager
def mps_daemon() -> Iterator[str]:
    """Gives the folder of its pipes, or "" where there is no MPS."""
    hold = 'echo "$CUDA_MPS_PIPE_DIRECTORY"; cat'
    command = [str(ROOT / "scripts/with-mps"), "sh", "-c", hold]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as holder:
        assert holder.stdout
        yield holder.stdout.readline().strip()


@contextmanager
def started(
    recipes: Iterable[Recipe], options: argparse.Namespace
) -> Iterator[dict[Recipe, Server]]:
    """Starts the servers side by side, and ends them together.

    Each has an MPS daemon of its own. Under one, a rank that resizes its stacks waits for every
    client's kernels, and those may be waiting for a rank that it holds up in turn.
    """
    servers: dict[Recipe, Server] = {}
    with ExitStack() as daemons, ExitStack() as waits, ExitStack() as closes:
        for recipe in dict.fromkeys(recipes):
            mps = daemons.enter_context(mps_daemon())
            server = servers[recipe] = Server(recipe, options, mps)
            waits.callback(server.lab.wait)
            closes.callback(server.lab.close)
        say(f"starting {', '.join(recipe.name for recipe in servers)}")
        yield servers
