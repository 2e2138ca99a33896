"""A program gets Braid by whichever name it opens NCCL, with another NCCL in its path."""

import shutil
import unittest

from user import BRAID, BUILD, LIBRARY, PYTHON, Case

OTHER = BUILD / "tests/e2e/cli/jobs/other_nccl/libnccl.so.2.19.3"
# It prints whether it got Braid, and how many files of that name it has loaded.
OPEN = """
import ctypes, os, sys
library = ctypes.CDLL(os.environ.get(sys.argv[1], sys.argv[1]))
files = {line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}
print(hasattr(library, "braidGetVersion"), len(files))
"""
VARIABLES = ["VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH", "TF_NCCL_LIB"]


class Names(Case):
    def setUp(self):
        super().setUp()
        for name in ("libnccl.so", "libnccl.so.2"):
            (self.folder / name).symlink_to(OTHER)
        # As an image sets them.
        self.others = dict.fromkeys(VARIABLES, OTHER) | {"LD_LIBRARY_PATH": self.folder}

    def opens(self, name, *launcher, **settings):
        program, *words = [*launcher, *PYTHON, "-c", OPEN, name]
        return self.braid(*words, program=program, **self.others | settings).stdout

    def test_the_settings_lead_every_name_to_braid(self):
        line = 'eval "$("$0" env --network none)"; exec "$@"'
        for name in ["libnccl.so", "libnccl.so.2", *VARIABLES]:
            with self.subTest(name):
                self.assertEqual(self.opens(name), "False 1\n")
                self.assertEqual(self.opens(name, "sh", "-c", line, BRAID), "True 1\n")

    def test_the_variable_that_ray_copies_holds_where_the_library_is_elsewhere(self):
        head = self.folder / "head"
        head.mkdir()
        for file in (BRAID, LIBRARY):
            shutil.copy(file, head)
        copied = self.report("env", "--json", "--network", "none", program=head / "braid")
        shutil.rmtree(head)
        worker = {"LD_PRELOAD": LIBRARY, VARIABLES[0]: copied[VARIABLES[0]]}
        self.assertEqual(self.opens(VARIABLES[0], **worker), "True 1\n")

    def test_options_that_cannot_be_meant_are_refused(self):
        self.braid("env", "--compose", "a b", status=2, says="a service's name")
        self.braid("env", "--compose=a", "--compose=b", status=2, says="one service")
        self.braid("env", "--compose=a", "--docker", status=2, says="one form")
        self.braid("env", "--sparkrun=~/hf", status=2, says="the whole path")
        self.braid("env", "--hosts=a", "--network=lo", status=2, says="is for one node")


if __name__ == "__main__":
    unittest.main()
