"""Runs the `braid` of the build that CTest names."""

import contextlib
import json
import os
import subprocess
import time
import unittest
from pathlib import Path

BUILD = Path(os.environ["BUILD"])
BRAID = BUILD / "braid"
LIBRARY = BUILD / "libnccl.so.2"
SANITIZED = bool(os.environ.get("SANITIZED"))
PATIENCE = 120
# A refusal exits at once. A pointer left on the stack would hide its leak in some runs.
STRICT_ON_LEAKS = (
    "use_stacks=0:use_registers=0:print_suppressions=0:"
    f"suppressions='{Path(__file__).with_name('leaks.supp')}'"
)
OPERATIONS = [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "alltoall",
    "gather",
    "scatter",
    "sendrecv",
]


def environment(settings):
    foreign = ("NCCL_", "BRAID_", "RANK", "WORLD_SIZE", "LOCAL_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    kept["XDG_CONFIG_HOME"] = str(BUILD / "no-config")  # or `bench` would use the user's cluster
    return kept | {"BRAID_DEVICE": "cpu"} | {name: str(value) for name, value in settings.items()}


@contextlib.contextmanager
def started(words, *more, program=BRAID, options=None, **settings):
    """`words` is split at spaces, `more` is not, and `settings` go into the environment."""
    with subprocess.Popen(
        [program, *words.split(), *more],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment(settings),
        **(options or {}),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    """Returns only when every process that holds the command's output has gone."""
    out, err = process.communicate(timeout=PATIENCE)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def reason_for_no_lab():
    """None if this machine can run `braid lab`."""
    with started("lab pair true") as probe:
        complaint = finish(probe).stderr
    is_refused = "cannot make namespaces" in complaint or "privileged container" in complaint
    return complaint if is_refused else None


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


class Case(unittest.TestCase):
    def ended(self, process, status=0, says=""):
        done = finish(process)
        self.assertEqual(done.returncode, status, f"{done.args}\n{done.stdout}{done.stderr}")
        self.assertIn(says, done.stderr)
        return done

    def braid(self, words, *more, status=0, says="", **settings):
        if status == 2:
            settings["LSAN_OPTIONS"] = STRICT_ON_LEAKS
        with started(words, *more, **settings) as process:
            return self.ended(process, status, says)

    def report(self, words, *more, **settings):
        return json.loads(self.braid(words, *more, **settings).stdout)
