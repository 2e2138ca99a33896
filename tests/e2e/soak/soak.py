#!/usr/bin/env python3
"""Runs seeded programs on lab clusters under seeded stalls, flaps and loss. BUILD names the build.

Each test runs once on each cluster, or with --faults, in turn until there have been that many."""

import argparse
import itertools
import json
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.dont_write_bytecode = True
sys.path.append(str(HERE.parent / "library"))

from cluster import BUILD, environment, skip_without_labs  # noqa: E402
from faults import CLUSTERS  # noqa: E402

TESTS = ["programs", "recovery"]
# Beyond BRAID_PATIENCE, so that the log of a hang says whom each call waits for.
PATIENCE = 70
# Only a job's first init finds the paths, and only a long job shows a slow leak.
SECONDS = [2, 2, 10, 30, 30, 90]


def run_job(test, cluster, seed, seconds, patience=PATIENCE, plant=None):
    """Returns job.py's outcome. That of a failure also has `logs`, a folder which is kept."""
    logs = tempfile.mkdtemp(prefix="braid-soak-")
    order = {"test": test, "cluster": cluster, "seed": seed, "seconds": seconds}
    details = {"build": str(BUILD), "patience": patience, "plant": plant, "logs": logs}
    lab = [BUILD / "braid", "lab", *CLUSTERS[cluster].lab.split(), "--ranks", "0", "--"]
    ended = subprocess.run(
        [*lab, sys.executable, "-B", HERE / "job.py", json.dumps(order | details)],
        # Under MPS a process has two queues by default, so its threads' kernels could deadlock.
        # What a thread's cache holds has been freed, but the census would count it as in use.
        env=environment(
            {"CUDA_DEVICE_MAX_CONNECTIONS": 8, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
        ),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if ended.returncode:
        outcome = {"failure": f"the lab failed: {ended.stderr}", "whereabouts": []}
    else:
        outcome = json.loads(ended.stdout)
    if "failure" in outcome:
        return order | outcome | {"logs": logs}
    shutil.rmtree(logs)
    return order | outcome


def describe(outcome):
    name = "{test} on {cluster}, seed {seed}".format(**outcome)
    if "failure" not in outcome:
        faults, calls = sum(outcome["faults"].values()), outcome["counts"]["checked calls"]
        return f"{name}: {faults} faults, {calls} checked calls"
    device = f"BRAID_DEVICE={environment({})['BRAID_DEVICE']}"
    options = "--test {test} --cluster {cluster} --seed {seed} --seconds {seconds}"
    again = shlex.join([f"BUILD={BUILD}", device, str(HERE / "soak.py")])
    return "\n    ".join(
        [
            f"FAILED: {name}: {outcome['failure']}",
            *outcome["whereabouts"],
            f"the faults and the ranks' messages are in {outcome['logs']}",
            f"to repeat it: {again} {options.format(**outcome)}",
        ]
    )


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--test", action="append", choices=TESTS, help="only this one; may be repeated")
    add("--cluster", action="append", choices=CLUSTERS, help="likewise")
    add("--seed", type=int, default=random.randrange(1 << 32), help="of the first job")
    add("--seconds", type=float, help="in which a job's storms begin; else by its seed")
    add("--faults", type=int, help="how many to make, at least")
    add("--jobs", type=int, default=3, help="how many run side by side (3)")
    add("--patience", type=int, default=PATIENCE, help="seconds of calm that make a hang (70)")
    add("--keep-going", action="store_true", help="start further jobs after one has failed")
    return parser.parse_args()


def seconds_of(seed, options):
    return random.Random(seed).choice(SECONDS) if options.seconds is None else options.seconds


def main():
    options = parse_options()
    skip_without_labs()
    cases = list(itertools.product(options.cluster or CLUSTERS, options.test or TESTS))
    queue = enumerate(itertools.cycle(cases) if options.faults else cases, options.seed)
    faults, counts, jobs = Counter(), Counter(), Counter()
    began = time.monotonic()
    running = set()
    with ThreadPoolExecutor(options.jobs) as pool:
        while True:
            enough = options.faults and faults.total() >= options.faults
            if not enough and (options.keep_going or not jobs["failed"]):
                for seed, (cluster, test) in itertools.islice(queue, options.jobs - len(running)):
                    job = (test, cluster, seed, seconds_of(seed, options), options.patience)
                    running.add(pool.submit(run_job, *job))
            if not running:
                break
            ended, running = wait(running, return_when=FIRST_COMPLETED)
            for outcome in (job.result() for job in ended):
                print(describe(outcome), flush=True)
                jobs["failed" if "failure" in outcome else "passed"] += 1
                faults.update(outcome.get("faults"))
                counts.update(outcome.get("counts"))
    seconds = time.monotonic() - began
    print(f"\n{jobs['passed']} jobs passed and {jobs['failed']} failed, in {seconds:.0f} s")
    for what, count in [("faults", faults.total()), *faults.most_common(), *counts.most_common()]:
        print(f"{count:10} {what}")
    return 1 if jobs["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
