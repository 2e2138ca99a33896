#!/usr/bin/env python3
"""Times unmodified vLLM on Braid and on NCCL, over the lab's emulated RDMA.

The servers of a shape run at once and are timed in turn. `bench/figures --draw` takes the output.
"""

import argparse
import math
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import serving_models
from figures_main import save
from figures_parts import describe_machine
from nccl_tunings import TUNINGS, settings_of
from serving_client import prompts
from serving_lab import Fault
from serving_server import (
    Recipe,
    Server,
    Shape,
    on_braid,
    on_nccl,
    say,
    started,
)

SHAPES = {f"tp{nodes}": Shape(serving_models.LARGE, tensor=nodes) for nodes in (2, 4)}
DECODES = {1: 128, 32: 48}  # The tokens that each sequence generates, by the size of the batch.
DECODE_PROMPT = 8
PREFILLS = (512, 2048)
WAKING_SECONDS = 0.25
# Rounding moves a logprob by about 0.02, and one part missing from one sum by 0.15 or more.
ROUNDING_AT_MOST = 0.1


def root_mean_square(errors: Sequence[float]) -> float:
    return math.sqrt(statistics.fmean(error**2 for error in errors))


@dataclass
class Entrant:
    """A server and its figures, of which each round adds one to every list."""

    server: Server
    library: str
    speeds: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    prefills: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    fault: str = ""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Some tunings hang NCCL, and the others' figures are still worth having."""
        try:
            yield
        except Fault as fault:
            self.fault = str(fault)
            say("\n".join([f"{self.server.name} is out: {fault}", *self.server.explain()]))

    def seconds_for(self, batch: int, length: int, count: int, seed: int) -> float:
        asked = prompts(self.server.recipe.shape.model, batch, length, seed)
        began = time.perf_counter()
        self.server.client.generate(asked, count)
        return time.perf_counter() - began

    def warm_up(self, patience: float) -> None:
        with self.attempt():
            self.server.await_start(patience)
            for batch in DECODES:
                self.seconds_for(batch, DECODE_PROMPT, 8, seed=0)
            for length in PREFILLS:
                self.seconds_for(1, length, 1, seed=0)
            self.library = self.server.library()

    def take_turn(self, seed: int) -> None:
        server = self.server
        # The server and its NIC have gone to sleep since their last turn.
        awake_at = time.monotonic() + WAKING_SECONDS
        while time.monotonic() < awake_at:
            self.seconds_for(1, DECODE_PROMPT, 8, seed=0)
        before = server.lab.traffic()
        for length in PREFILLS:
            self.prefills[length].append(1e3 * self.seconds_for(1, length, 1, seed))
        for batch, count in DECODES.items():
            seconds = self.seconds_for(batch, DECODE_PROMPT, count, seed)
            self.speeds[batch].append(batch * count / seconds)
        if "sockets" not in (server.recipe.tuning or ""):
            server.expect_rdma(server.lab.traffic() - before, sum(PREFILLS))

    def check(self, judge: Server) -> None:
        batch = prompts(judge.recipe.shape.model, 1, DECODE_PROMPT)
        with self.attempt():
            error = root_mean_square(self.server.client.decoding_errors(judge.client, batch, 64))
            if not error <= ROUNDING_AT_MOST:
                raise Fault(f"its logprobs are {error:.3f} from those of {judge.name}")

    def figures(self) -> dict[str, Any]:
        tuning = self.server.recipe.tuning
        run = {"library": self.library, "settings": settings_of(tuning) if tuning else {}}
        if self.fault:
            return run | {"fault": self.fault}
        rounds = {"tokens_per_second": self.speeds, "prefill_ms": self.prefills}
        medians = {
            name: {size: round(statistics.median(each), 1) for size, each in sizes.items()}
            for name, sizes in rounds.items()
        }
        return run | medians | {"rounds": rounds}

    def __str__(self) -> str:
        speeds = [f"{each[-1]:.0f} at batch {size}" for size, each in self.speeds.items()]
        prefills = [f"{each[-1]:.1f} ms for {size}" for size, each in self.prefills.items()]
        return f"{self.server.name}: tokens/s {', '.join(speeds)}; prefill {', '.join(prefills)}"


def recipes_for(shape: Shape, tunings: Sequence[str]) -> list[Recipe]:
    """Braid runs on its own cabling, and also on NCCL's where that is another."""
    rivals = [on_nccl(shape, tuning) for tuning in tunings]
    return list(dict.fromkeys([on_braid(shape), replace(rivals[0], tuning=None), *rivals]))


@contextmanager
def cores_for(timed: Server, servers: Sequence[Server]) -> Iterator[None]:
    """An idle server spins for a while, and polls after that. Here they all share one core."""
    cores = sorted(os.sched_getaffinity(0))
    try:
        for server in servers:
            server.confine(cores[:-1] or cores if server is timed else cores[-1:])
        yield
    finally:
        for server in servers:
            server.confine(cores)


def measure(
    shape: Shape, servers: Mapping[Recipe, Server], options: argparse.Namespace
) -> dict[str, Any]:
    """Returns a part for each topology. Raises Fault unless Braid starts."""
    recipes = recipes_for(shape, options.tunings)
    entrants = [Entrant(servers[recipe], recipe.library) for recipe in recipes]
    first = entrants[0].server
    first.await_start(options.start_seconds)
    with ThreadPoolExecutor(len(entrants)) as pool:
        list(pool.map(lambda entrant: entrant.warm_up(options.patience), entrants))
    for turn in range(options.rounds):
        for entrant in entrants:
            if not entrant.fault:
                with entrant.attempt(), cores_for(entrant.server, list(servers.values())):
                    entrant.take_turn(seed=1 + turn)
                    say(str(entrant))
    sound = [entrant for entrant in entrants if not entrant.fault]
    for entrant in sound:
        entrant.check(judge=sound[0].server)

    about = {
        "machine": describe_machine(cpu=False),
        "date": time.strftime("%Y-%m-%d"),
        "rate": options.rate,
        "pcie_rate": options.pcie_rate,
        "vllm": first.vllm,
        "model": shape.model.description,
        "parallel": f"tensor parallel on {shape.tensor}",
    }
    parts: dict[str, Any] = {}
    for recipe, entrant in zip(recipes, entrants, strict=True):
        part = parts.setdefault(f"vllm-{recipe.topology}", about | {"runs": []})
        part["runs"].append(entrant.figures())
    return parts


def require_comparison(parts: Mapping[str, Any]) -> None:
    """There must be figures from every server on Braid, and from one on NCCL."""
    runs = [run for part in parts.values() for run in part["runs"]]
    for run in runs:
        if "fault" in run and run["library"].startswith("Braid"):
            raise Fault(f"Braid has no figures: {run['fault']}")
    if all("fault" in run for run in runs if run["library"].startswith("NCCL")):
        raise Fault("NCCL has no figures under any tuning")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def tunings(text: str) -> list[str]:
    for name in text.replace("+", ",").split(","):
        if name not in TUNINGS:
            known = ", ".join(TUNINGS)
            raise argparse.ArgumentTypeError(f"no tuning is called '{name}'; choose from {known}")
    return text.split(",")


def absolute(text: str) -> Path:
    return Path(text).resolve()


def parse(parser: argparse.ArgumentParser, shapes: Mapping[str, Shape]) -> argparse.Namespace:
    """Adds the options that the tests have too."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "braid/models")
    add = parser.add_argument
    add("build", type=absolute, metavar="BUILD_DIR")
    add("shapes", nargs="*", metavar="SHAPE", help=f"all, by default: {', '.join(shapes)}")
    add("--rate", help="of each half, as for `braid lab`")
    add("--pcie-rate", metavar="RATE", help="of each PCIe link, as for `braid lab`")
    add(
        "--tunings",
        type=tunings,
        default="plain,simple,lean,unmixed,unmixed+lean",
        metavar="LIST",
        help=f"NCCL gets a server for each (%(default)s); + joins any of {', '.join(TUNINGS)}",
    )
    add("--rounds", type=positive, default=5, metavar="N", help="of timing (%(default)s)")
    add("--nccl", type=absolute, metavar="LIB", help="in place of PyTorch's own")
    add("--vllm-arg", action="append", default=[], metavar="ARG", help="for every `vllm serve`")
    add("--start-seconds", type=positive, default=600, metavar="N", help="for a server to start")
    add("--patience", type=positive, default=60, metavar="N", help="seconds to wait for an answer")
    add("--logs", type=absolute, metavar="DIR", help="for the servers' output (a new folder)")
    add("--cache", type=absolute, default=cache, metavar="DIR", help="for models (%(default)s)")
    options = parser.parse_intermixed_args()
    if unknown := set(options.shapes) - set(shapes):
        parser.error(f"no shape is called '{min(unknown)}'; choose from {', '.join(shapes)}")
    if not (options.build / "braid").is_file():
        parser.error(f"{options.build} has no braid; run make first")
    if options.nccl and not options.nccl.is_file():
        parser.error(f"--nccl: {options.nccl} does not exist")
    options.shapes = [shapes[name] for name in dict.fromkeys(options.shapes or shapes)]
    return options


def prepare(shapes: Sequence[Shape], options: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    if not shutil.which("vllm"):
        raise Fault("vllm is not on PATH")
    options.logs = options.logs or Path(tempfile.mkdtemp(prefix="braid-vllm-"))
    options.logs.mkdir(parents=True, exist_ok=True)
    serving_models.provide((shape.model for shape in shapes), options.cache)
    say(f"the models are in {options.cache}, and the logs go to {options.logs}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("vllm.json"), metavar="FILE")
    options = parse(parser, SHAPES)
    parts: dict[str, Any] = {}
    try:
        prepare(options.shapes, options)
        save(options.out, parts)
        for shape in options.shapes:
            with started(recipes_for(shape, options.tunings), options) as servers:
                measured = measure(shape, servers, options)
                parts |= measured
                save(options.out, parts)
            require_comparison(measured)
    except (Fault, OSError) as fault:
        print(f"{parser.prog}: {fault}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
