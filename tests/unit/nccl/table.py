"""The table in docs/interface.md says of each function what the library does."""

import ctypes
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "abi"))
from binary import LIBRARY, ROOT, exports
from header import Header

REFUSAL = "Braid has no device-side or one-sided interface"


def documented():
    """Yields each function and its state."""
    page = (ROOT / "docs/interface.md").read_text()
    for names, state in re.findall(r"^\| (`.*?) \| (works|no effect|refuses) \|", page, re.M):
        for name in re.findall(r"`(\w+)`", names):
            yield "nccl" + name, state


def call_all_with_zeros():
    library = ctypes.CDLL(str(LIBRARY))
    for name, _ in documented():
        if name != "ncclParamDumpAll":
            getattr(library, name)(*[ctypes.c_void_p()] * 32)


class Table(unittest.TestCase):
    rows = tuple(documented())

    def names_that(self, *states):
        return {name for name, state in self.rows if state in states}

    def test_every_function_has_one_row(self):
        exported = [name for name in exports(LIBRARY) if name.startswith("nccl")]
        self.assertEqual(len(exported), 97)
        self.assertEqual(sorted(name for name, _ in self.rows), sorted(exported))

    def test_none_crashes_on_null_and_just_those_that_are_said_to_refuse_do(self):
        done = subprocess.run(
            [sys.executable, "-B", __file__, "--call"],
            capture_output=True,
            text=True,
            timeout=60,
            check=True,
            env=os.environ | {"BRAID_DEVICE": "cpu"},
        )
        refused = re.findall(rf"(nccl\w+): {REFUSAL}", done.stderr)
        self.assertEqual(set(refused), self.names_that("refuses"))

    def test_all_the_others_are_declared_and_called_by_a_test(self):
        declared = Header("nccl.h").functions.keys() | Header("nccl_recent.h").functions.keys()
        offered = self.names_that("works", "no effect") - {"ncclResetDebugInitInternal"}
        self.assertEqual(offered, declared)
        sources = [*ROOT.glob("tests/unit/nccl/*.c"), *ROOT.glob("tests/support/*.c")]
        called = set(re.findall(r"nccl\w+", "".join(path.read_text() for path in sources)))
        self.assertEqual(offered - called, set())


if __name__ == "__main__":
    call_all_with_zeros() if "--call" in sys.argv else unittest.main()
