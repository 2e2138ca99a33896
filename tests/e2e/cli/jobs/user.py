"""A user at node0 of a lab, whose /proc shows only the lab's processes."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[3]
BUILD = Path(os.environ["BUILD"])
BRAID = BUILD / "braid"
LIBRARY = BUILD / "libnccl.so.2"
PATIENCE = 180
NODES = ["node0", "node1", "node2", "node3"]
PYTHON = [sys.executable, "-SB"]
RANK = [*PYTHON, HERE / "rank.py"]
FOREIGN = ("NCCL_", "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "OMPI_", "SLURM_")


def on(*nodes, rsh="braid lab exec"):
    return ["--hosts", ",".join(nodes or NODES), "--rsh", rsh]


def environment(settings):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)}
    return kept | {"BRAID_DEVICE": "cpu"} | {name: str(value) for name, value in settings.items()}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return outcome


def processes(word):
    """Those that have `word` among their arguments."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if os.fsencode(word) in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(prefix="daily-", dir=os.environ.get("DISK")))
        self.addCleanup(shutil.rmtree, self.folder)

    def start(self, *words, program=BRAID, **settings):
        process = subprocess.Popen(
            [program, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="surrogateescape",
            env=environment(settings),
            cwd=self.folder,
        )
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def finish(self, process, status=0, says=""):
        out, err = process.communicate(timeout=PATIENCE * 4)
        self.assertEqual(process.returncode, status, f"{process.args}\n{out[-3000:]}{err[-3000:]}")
        self.assertIn(says, err)
        return subprocess.CompletedProcess(process.args, status, out, err)

    def braid(self, *words, status=0, says="", **settings):
        return self.finish(self.start(*words, **settings), status, says)

    def report(self, *words, **settings):
        return json.loads(self.braid(*words, **settings).stdout)

    def script(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    def cut(self, *words):
        self.braid("lab", "cut", *words)
        self.addCleanup(self.braid, "lab", "mend", words[-1])


def main_in_lab(*lab):
    if "BRAID_LAB_NODE" in os.environ:
        unittest.main()
    probe = subprocess.run(
        [BRAID, "lab", "pair", "--", "true"], capture_output=True, text=True, check=False
    )
    if "cannot make namespaces" in probe.stderr or "privileged container" in probe.stderr:
        print("skipped:", probe.stderr)
        sys.exit(77)
    os.execv(BRAID, [BRAID, "lab", *lab, "--ranks", "0", "--", sys.executable, "-B", *sys.argv])
