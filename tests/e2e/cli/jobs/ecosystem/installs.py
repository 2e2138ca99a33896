"""pip, as users run it: a whole build, with the GPU kernels where there is nvcc."""

import shutil
import sys
import unittest

from packages import PackageCase
from user import ROOT


class Pip(PackageCase):
    def test_from_a_git_url_on_a_machine_without_the_development_packages(self):
        hidden = "--config-settings=cmake.define.CMAKE_IGNORE_PATH=/usr/include"
        self.tool(*self.make_venv(), "install", hidden, f"git+file://{ROOT}")
        self.check_installed(self.folder / "venv")
        if shutil.which("nvcc"):
            kernels = ROOT / "tests/abi/fatbin.py"
            built = {"BUILD": self.folder / "venv/lib/braid", "HAS_CUDA": "ON", "CC": "cc"}
            self.tool(sys.executable, "-B", kernels, "-k", "hopper", **built)


if __name__ == "__main__":
    unittest.main()
