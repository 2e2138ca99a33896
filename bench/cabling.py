#!/usr/bin/env python3
"""Measures striping, init, faults and idling on lab clusters. See docs/performance.md.

Usage: bench/cabling.py BUILD_DIR [PART...], after `make test-programs`.
"""

import argparse
import importlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

RUNS = 5
Rows = Iterator[tuple[str, list[float], str]]


def rig() -> Any:
    """The tests' driver, which reads BUILD as it is imported."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/e2e/library"))
    return importlib.import_module("cluster")


def share_of_bound(lab: str, megabits: float, size: str = "64M") -> float:
    """An all-reduce's bus bandwidth, as a percentage of what a node can send."""
    command = f"lab {lab} -- braid bench all_reduce -b {size} -e {size} --iters 2 -w 1 -c 0 --json"
    done = subprocess.run(
        [rig().BUILD / "braid", *command.split()],
        env=rig().environment({}),
        stdout=subprocess.PIPE,
        check=True,
        timeout=300,
    )
    row = json.loads(done.stdout)["rows"][0]
    return 100 * 8000 * float(row["out_of_place"]["busbw"]) / megabits


def striping() -> Rows:
    for name, lab, megabits, target in [
        ("pair, 400 + 400 Mbit/s", "pair --rate 400M", 800, 90),
        ("pair, 400 + 200 Mbit/s", "pair --rate 400M --rate 0.0.1=200M", 600, 85),
        ("ring of 4, PCIe 2 x 400 Mbit/s", "ring:4 --rate 400M --pcie-rate 400M", 800, 85),
    ]:
        yield name, [share_of_bound(lab, megabits) for _ in range(3)], f"% (at least {target})"


def rdma() -> Rows:
    slow = "--pcie-rate 0.1=50M"
    for topology in ("ring:3", "ring:4", "switch:4"):
        for name, more, megabits in [("", "", 200), (", a link halved", slow, 150)]:
            lab = f"{topology} --rdma --twin-arp --pcie-rate 100M {more}"
            shares = [share_of_bound(lab, megabits, "32M") for _ in range(3)]
            yield f"RDMA, {topology}{name}", shares, "% (at least 96)"


def init() -> Rows:
    times = []
    for _ in range(RUNS):
        with rig().Cluster("ring:4") as cluster:
            times.append(cluster.init().init_seconds)
    yield "init, ring of 4", times, "s (under 1)"


def time_cut(lab: str, place: str, silent: bool) -> tuple[float, float]:
    """The longest round of small calls across a cut, and how long the mended path is idle."""
    with rig().Cluster(lab, NCCL_DEBUG="INFO") as cluster:
        group = cluster.init()
        group.churn(4096)
        time.sleep(0.2)
        cluster.cut(place, silent)
        rig().wait_until(lambda: len(cluster.warnings()) >= 2, "the warnings")
        pause = group.stop()[1]
        time.sleep(2)
        start = time.monotonic()
        cluster.mend(place)
        rig().wait_until(lambda: cluster.log().count("is back in use") >= 2, "the cable")
        return pause, time.monotonic() - start


def time_no_cut() -> float:
    with rig().Cluster("ring:4") as cluster:
        group = cluster.init()
        group.churn(4096)
        time.sleep(1)
        return float(group.stop()[1])


def failover() -> Rows:
    returns: list[float] = []
    yield "longest round, with no cut", [time_no_cut() for _ in range(RUNS)], "s"
    for name, lab, place in [("half", "pair", "0.0.1"), ("ring's cable", "ring:4", "0.0")]:
        for how, silent, target in [("pulled", False, 0.1), ("silent", True, 1)]:
            pauses, waits = zip(*(time_cut(lab, place, silent) for _ in range(RUNS)), strict=True)
            returns += waits
            yield f"pause, {name} {how}", list(pauses), f"s (under {target})"
    yield "mended until used again", returns, "s (under 5)"


def pace(group: Any, done: Callable[[], bool]) -> float:
    """Checked all-reduces of 4 KiB a second, until `done`."""
    calls, start = 0, time.monotonic()
    while not calls or not done():
        group.call("all_reduce", 4096, times=100)
        calls += 100
    return calls / (time.monotonic() - start)


def pace_for(group: Any, seconds: float) -> float:
    end = time.monotonic() + seconds
    return pace(group, lambda: time.monotonic() > end)


def time_loss(lab: str) -> tuple[float, ...]:
    """Paces, and then the seconds until the warning. The lossy one spans three retries."""
    with rig().Cluster(lab, after_up=True) as cluster:
        group = cluster.init()
        cluster.settled = False
        healthy = pace_for(group, 3)
        for node in (0, 1):
            cluster.lose(f"{node}.0.1", "1%")
        start = time.monotonic()
        pace(group, lambda: bool(cluster.warnings()) or time.monotonic() > start + 10)
        warned = time.monotonic() - start
        lossy = pace_for(group, 16)
        cluster.cut("0.0.1")
        return healthy, pace_for(group, 3), lossy, warned


def loss() -> Rows:
    names = ["healthy", "a half cut", "a half loses 1%", "until it is named"]
    for transport, lab in [("TCP", "pair"), ("RDMA", "pair --rdma")]:
        figures = zip(*(time_loss(lab) for _ in range(3)), strict=True)
        for name, values, unit in zip(names, figures, [*["calls/s"] * 3, "s"], strict=True):
            yield f"{transport}, {name}", list(values), unit


def death() -> Rows:
    times = []
    for rank in range(4):
        with rig().Cluster("ring:4") as cluster:
            cluster.init().tell("until-error", 4096)
            time.sleep(0.2)
            start = time.monotonic()
            cluster.puppets[rank].signal(signal.SIGKILL)
            times.append(max(p.answer().at for p in cluster.puppets if not p.killed) - start)
    yield "SIGKILL until the last error", times, "s (under 2)"


def time_idle_death(rank: int, stopped: bool) -> float:
    with rig().Cluster("ring:4") as cluster:
        cluster.init()
        if stopped:
            cluster.puppets[rank].signal(signal.SIGSTOP)
        time.sleep(2)
        start = time.monotonic()
        cluster.puppets[rank].signal(signal.SIGKILL)
        rig().wait_until(lambda: len(cluster.warnings("has lost")) == 3, "the warnings")
        return time.monotonic() - start


def idle_death() -> Rows:
    for name, stopped in [("idle", False), ("idle and stopped", True)]:
        yield f"SIGKILL, {name}", [time_idle_death(r, stopped) for r in range(4)], "s (under 2)"


def time_late_cable(lab: str, silent: bool, after: float) -> float:
    """From the mending of a cable that was out at init until both its halves are in use."""
    with rig().Cluster(lab, NCCL_DEBUG="INFO") as cluster:
        cluster.settled = False
        cluster.cut("0.0", silent)
        cluster.init()
        time.sleep(after)
        start = time.monotonic()
        cluster.mend("0.0")
        found = r"NET/IB \w+ to \w+" if "--rdma" in lab else r"NET/Socket \w+ to \w+"
        pattern = re.compile(rf"({found}) to node\d works now")
        rig().wait_until(lambda: len(set(pattern.findall(cluster.log()))) >= 2, "the cable")
        return time.monotonic() - start


def late_cables() -> Rows:
    for transport, flag in [("TCP", ""), ("RDMA", "--rdma")]:
        for how, silent in [("pulled", False), ("silent", True)]:
            labs = [f"{topology} {flag}" for topology in ("pair", "ring:4")]
            times = [time_late_cable(lab, silent, 0.7 * i) for lab in labs for i in range(4)]
            yield f"late cable, {how}, {transport}", times, "s (under 5)"


def abort() -> Rows:
    times = []
    for _ in range(2 * RUNS):
        with rig().Cluster("ring:4") as cluster:
            waiter, *others = cluster.init().puppets
            for puppet in others:
                puppet.signal(signal.SIGSTOP)
            times.append(float(waiter.ask("abort 0")))
            for puppet in others:
                puppet.signal(signal.SIGCONT)
    yield "abort, with every peer frozen", times, "s (under 0.1)"


def threads_time(puppet: Any) -> float:
    """The seconds for which the library's threads have run, without the emulated NIC's."""
    tasks = Path(f"/proc/{puppet.pid}/task").iterdir()
    own = (task for task in tasks if (task / "comm").read_text().startswith("braid-"))
    return sum(int((task / "schedstat").read_text().split()[0]) for task in own) / 1e9


def idling() -> Rows:
    seconds = 5
    for lab in ("pair", "switch:4", "ring:4", "switch:8", "ring:8"):
        with rig().Cluster(f"{lab} --rdma", after_up=True) as cluster:
            cluster.init().call("all_reduce", 4096)
            time.sleep(2)
            before = {puppet: threads_time(puppet) for puppet in cluster.puppets}
            time.sleep(seconds)
            shares = [100 * (threads_time(p) - used) / seconds for p, used in before.items()]
        yield f"idle, {lab}", shares, "% of a core (under 3)"


def main() -> None:
    listed = (striping, rdma, init, failover, late_cables, loss, death, idle_death, abort, idling)
    parts: dict[str, Callable[[], Rows]] = {part.__name__: part for part in listed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}")
    if not (arguments.build / "tests/cluster_puppet").exists():
        parser.error(f"{arguments.build} has no tests; run `make test-programs`")
    os.environ["BUILD"] = str(arguments.build)
    print(f"{'':32} {'least':>7} {'median':>7} {'most':>7} {'load':>5}")
    for part in arguments.parts or parts:
        for name, values, unit in parts[part]():
            figures = (min(values), statistics.median(values), max(values))
            cells = " ".join(f"{figure:7.3g}" for figure in figures)
            print(f"{name:32} {cells} {os.getloadavg()[0]:5.1f} {unit}", flush=True)


if __name__ == "__main__":
    main()
