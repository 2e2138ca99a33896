"""Which of make's targets install packages. apt-get, sudo and the build tools are mocks."""

import os
import shutil
import unittest

from user import ROOT, Case


class Make(Case):
    def setUp(self):
        """A machine that lacks libyaml until apt-get has installed it."""
        super().setUp()
        self.log = self.folder / "log"
        self.log.touch()
        for program in ("bin/apt-get", "bin/cmake", "bin/ctest", "build/braid"):
            self.script(program, f'echo "${{0##*/}} $*" >>"{self.log}"')
        self.script("bin/sudo", 'exec "$@"')
        self.script(
            "bin/mock-cc",
            f'case $1 in *libyaml.a) grep -q "install.*libyaml-dev" "{self.log}" || exit;; esac\n'
            f'exec "{shutil.which("cc")}" "$@"',
        )
        (self.folder / "build/Testing/Temporary").mkdir(parents=True)
        (self.folder / "build/Testing/Temporary/LastTest.log").touch()

    def make(self, *words, **expected):
        path = f"{self.folder}/bin:{os.environ['PATH']}"
        words = ["-C", ROOT, f"BUILD={self.folder}/build", *words]
        return self.braid(*words, program="make", PATH=path, CC="mock-cc", MAKEFLAGS="", **expected)

    def programs_run(self):
        return list(dict.fromkeys(line.split()[0] for line in self.log.read_text().splitlines()))

    def test_plain_make_names_what_is_missing_and_installs_nothing(self):
        self.make(status=2, says="sudo apt-get install libyaml-dev")
        self.assertEqual(self.programs_run(), [])

    def test_plain_make_builds_after_make_needs(self):
        self.make("needs", says="apt-get: libyaml-dev")
        self.log.write_text("earlier install libyaml-dev\n")
        self.make()
        self.assertEqual(self.programs_run(), ["earlier", "cmake"])

    def test_make_demo_installs_says_so_builds_and_runs(self):
        self.make("-j4", "demo", says="apt-get: libyaml-dev")
        self.assertEqual(self.programs_run(), ["apt-get", "cmake", "braid"])

    def test_make_test_installs_says_so_builds_and_tests(self):
        self.make("test", "STAGES=native", says="apt-get: libyaml-dev")
        self.assertEqual(self.programs_run(), ["apt-get", "cmake", "ctest"])


if __name__ == "__main__":
    unittest.main()
