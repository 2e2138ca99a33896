"""One job under faults. soak.py runs this inside a lab, where it starts the ranks as its children.

Its argument and its output are JSON. After each storm all is mended, and the ranks must finish a
round before the next begins. So a later fault cannot hide a hang by shaking the job loose."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from faults import CLUSTERS, storms

SCRATCH = Path(os.environ["BRAID_LAB_SCRATCH"])
START_SECONDS = 120  # for the first rounds, beside a census
# A storm that falls this far behind only mends, or a busy machine would stretch its cuts unduly.
LAG_SECONDS = 3
LINE_BYTES = 256  # of a rank's file of doings
# No process ends, and no host is silent for long, until the log has been read.
DEATH = re.compile(
    r"^.*(has ended|out of reach|silent for|has lost rank|also lost).*$", re.MULTILINE
)
ERROR = re.compile(r"^.* braid error: .*$", re.MULTILINE)
FAILED_CHECK = re.compile(r"^\S+\.c:\d+: .*$", re.MULTILINE)


class Failure(Exception):
    pass


def lab(*words):
    subprocess.run(["braid", "lab", *words], check=True, stdout=subprocess.DEVNULL)


class Job:
    def __init__(self, build, test, cluster, seed, seconds, patience, plant, logs):
        self.test, self.seed, self.seconds, self.patience = test, seed, seconds, patience
        self.cluster = CLUSTERS[cluster]
        self.folder = Path(logs)
        self.log = (self.folder / "log").open("a", buffering=1)
        self.began = time.monotonic()
        self.faults = Counter()
        self.moving = 0  # faults since whose predecessor some rank has got on
        self.ranks = []
        size = len(self.cluster.nodes)
        for process, node in enumerate(self.cluster.nodes):
            words = [test, seed, process, size, SCRATCH, patience, *([plant] if plant else [])]
            with (SCRATCH / f"said.{process}").open("w") as said:
                self.ranks.append(
                    subprocess.Popen(
                        ["braid", "lab", "exec", str(node), 'exec "$RANK_PROGRAM"']
                        + [str(word) for word in words],
                        env=os.environ | {"RANK_PROGRAM": f"{build}/tests/soak_rank"},
                        stdin=subprocess.PIPE,
                        stdout=said,
                        stderr=self.log,
                    )
                )

    def note(self, text):
        self.log.write(f"{time.monotonic() - self.began:8.3f} {text}\n")

    def said(self):
        return [(SCRATCH / f"said.{n}").read_text().splitlines() for n in range(len(self.ranks))]

    def doings(self, process):
        path = SCRATCH / f"doing.{process}"
        page = path.read_bytes() if path.exists() else b""
        lines = (page[at : at + LINE_BYTES] for at in range(0, len(page), LINE_BYTES))
        return [line.partition(b"\0")[0].decode() for line in lines] or [""]

    def rounds(self):
        return int(self.doings(0)[0] or 0)

    def check_log(self):
        text = (self.folder / "log").read_text(errors="replace")
        if found := DEATH.search(text):
            raise Failure(f"false death: {found[0]}")
        if self.test == "programs" and (found := ERROR.search(text)):
            raise Failure(f"an error that the program did not ask for: {found[0]}")

    def check_alive(self):
        for process, rank in enumerate(self.ranks):
            if rank.poll() is not None:
                raise Failure(self.last_words(process))

    def last_words(self, process):
        """The first rank to fail a check is the cause, and the others' errors follow from it."""
        text = (self.folder / "log").read_text(errors="replace")
        found = FAILED_CHECK.search(text)
        return found[0] if found else f"process {process} ended: {self.ranks[process].returncode}"

    def wait_for(self, condition, what, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            self.check_alive()
            if time.monotonic() > deadline:
                self.check_log()
                raise Failure(f"hang: {what} has not come in {seconds} s of calm")
            time.sleep(0.01)

    def all_say(self, word):
        return lambda: all(word in lines for lines in self.said())

    def strike(self, fault, begins):
        if fault.kind in ("stalls", "long stalls"):
            self.note(f"{'stop' if begins else 'continue'} process {fault.place}")
            self.ranks[fault.place].send_signal(signal.SIGSTOP if begins else signal.SIGCONT)
            return
        if fault.kind == "lossy halves":
            words = ["lose", fault.place, f"{fault.share if begins else 0}"]
        elif begins:
            words = ["cut", *(["--silent"] if fault.silent else []), fault.place]
        else:
            words = ["mend", fault.place]
        self.note(f"braid lab {' '.join(words)}")
        lab(*words)

    def blow(self, storm):
        events = [(fault.start, True, fault) for fault in storm]
        events += [(fault.start + fault.seconds, False, fault) for fault in storm]
        began = time.monotonic()
        seen = None
        dropped = set()
        for at, begins, fault in sorted(events, key=lambda event: event[0]):
            time.sleep(max(0, began + at - time.monotonic()))
            self.check_alive()
            if begins and time.monotonic() > began + at + LAG_SECONDS:
                dropped.add(fault)
            if fault in dropped:
                continue
            self.strike(fault, begins)
            if begins:
                self.faults[fault.kind] += 1
                before, seen = seen, self.whereabouts()
                self.moving += seen != before

    def run(self):
        # The ranks of `programs` say so before their first init, and the others' after a census.
        self.wait_for(self.all_say("ready"), "the start", self.patience + START_SECONDS)
        deadline = time.monotonic() + self.seconds
        for storm, calm in storms(self.seed, self.cluster, self.seconds):
            if time.monotonic() >= deadline:
                break
            self.blow(storm)
            calm_until = min(time.monotonic() + calm, deadline)
            rounds = self.rounds()
            self.note(f"calm, after {rounds} rounds")
            self.wait_for(
                lambda rounds=rounds: self.rounds() > rounds, "the end of a round", self.patience
            )
            self.check_log()
            time.sleep(max(0, calm_until - time.monotonic()))
        (SCRATCH / "stop").touch()
        self.wait_for(self.all_say("done"), "the end", 3 * self.patience)
        self.check_log()
        self.note("the processes exit")
        for rank in self.ranks:
            rank.stdin.close()
        deadline = time.monotonic() + self.patience
        for process, rank in enumerate(self.ranks):
            try:
                if rank.wait(deadline - time.monotonic()):
                    raise Failure(self.last_words(process))
            except subprocess.TimeoutExpired:
                raise Failure(f"hang: process {process} does not exit") from None

    def counts(self):
        counts = Counter({"rounds": self.rounds(), "faults that struck a moving job": self.moving})
        for line in (line for lines in self.said() for line in lines):
            number, _, what = line.partition(" ")
            if what:
                counts[what] += int(number)
        return counts

    def whereabouts(self):
        return [
            f"process {process} (pid {rank.pid}), thread {thread}: {doing}"
            for process, rank in enumerate(self.ranks)
            for thread, doing in enumerate(self.doings(process)[1:])
            if doing
        ]

    def save_stacks(self):
        with (self.folder / "stacks").open("w") as stacks:
            for rank in self.ranks:
                if rank.poll() is None:
                    command = ["gdb", "-batch", "-ex", "thread apply all bt", "-p", str(rank.pid)]
                    subprocess.run(command, stdout=stacks, stderr=stacks, check=False)


def main():
    order = json.loads(sys.argv[1])
    job = Job(**order)
    outcome = {}
    try:
        job.run()
    except Failure as failure:
        outcome = {"failure": str(failure), "whereabouts": job.whereabouts()}
        if str(failure).startswith("hang") and not order["plant"] and shutil.which("gdb"):
            job.save_stacks()
    print(json.dumps(outcome | {"faults": job.faults, "counts": job.counts()}))


if __name__ == "__main__":
    main()
