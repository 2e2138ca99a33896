"""Each package, installed outside the checkout, runs the main job and serves a C program."""

import os
import shutil
import sys
import unittest

from user import BUILD, RANK, ROOT, Case

PROGRAM = """#include <braid.h>
#include <stdio.h>
int main(void) { return puts(braidGetVersion()) < 0; }
"""
PROJECT = """cmake_minimum_required(VERSION 3.22)
project(user C)
find_package(Braid REQUIRED)
add_executable(user user.c)
target_link_libraries(user Braid::nccl)
"""


class PackageCase(Case):
    def tool(self, program, *words, **settings):
        return self.braid(*words, program=program, **settings).stdout.strip()

    def check_installed(self, prefix):
        braid = prefix / "bin/braid"
        report = self.report("bench", "all_reduce", "-n", "2", "-e", "4K", "--json", program=braid)
        self.assertEqual(report["wrong"], 0)
        self.assertIn("[1] sum 3", self.tool(braid, "run", "-n", "2", "--", *RANK, "1"))
        self.assertEqual(self.tool(braid, "env", "--library"), f"{prefix}/lib/braid/libnccl.so.2")
        # Nowhere that the loader or the compiler looks by itself.
        places = {path.parent.name for path in prefix.rglob("*nccl*")}
        self.assertEqual(places, {"braid"})

        (self.folder / "user.c").write_text(PROGRAM)
        search = {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
        flags = self.tool("pkg-config", "--cflags", "--libs", "braid", **search).split()
        self.tool("cc", "user.c", "-o", "user", *flags)
        self.assertEqual(f"braid {self.tool('./user')}", self.tool(braid, "--version"))
        for name in ("man1/braid.1", "man1/braid-run.1", "man3/braidGetVersion.3"):
            page = self.braid(
                "-man", "-ww", "-Tascii", prefix / "share/man" / name, program="groff"
            )
            self.assertEqual(page.stderr, "")
            self.assertIn(f"Braid {self.tool('./user')}", page.stdout)
        self.assertTrue((prefix / "share/doc/braid/CHANGELOG.md").is_file())
        self.assertTrue((prefix / "share/bash-completion/completions/braid").is_file())

    def make_venv(self):
        self.tool(sys.executable, "-m", "venv", "--without-pip", "venv")
        if not (self.folder / "tools").exists():
            self.tool(sys.executable, "-m", "venv", "tools")
        return ["tools/bin/pip", "--python", "venv/bin/python", "--disable-pip-version-check"]


class Packages(PackageCase):
    def test_cmake_installs_a_tree_that_can_be_moved(self):
        self.tool("cmake", "--install", BUILD, "--prefix", self.folder / "first")
        self.check_installed(prefix := (self.folder / "first").rename(self.folder / "moved"))
        (self.folder / "CMakeLists.txt").write_text(PROJECT)
        self.tool("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
        self.tool("cmake", "--build", "build")
        self.assertEqual(self.tool("build/user"), self.tool("./user"))

    def test_the_deb_installs_and_goes_away(self):
        if not shutil.which("dpkg"):
            self.skipTest("there is no dpkg")
        # Without the flag, CPack would build whatever is out of date, beside other tests.
        config = ["--config", BUILD / "CPackConfig.cmake", "-D", "CPACK_CMAKE_GENERATOR=Ninja"]
        self.tool("cpack", *config, "-B", "made")
        (deb,) = self.folder.glob("made/*.deb")
        (root := self.folder / "root").joinpath("var/lib/dpkg").mkdir(parents=True)
        dpkg = ["dpkg", f"--root={root}", "--log=/dev/null", "--force-not-root,depends,bad-path"]
        self.tool(*dpkg, "--install", deb)
        self.check_installed(root / "usr")
        self.tool(*dpkg, "--remove", "braid")
        self.assertEqual([path for path in root.glob("usr/**/*") if not path.is_dir()], [])

    def test_pip_builds_a_wheel_that_installs_and_goes_away(self):
        pip = self.make_venv()
        # `make test-ecosystem` builds as users do, which takes several times as long.
        quick = ["-Ccmake.define.BRAID_CUDA=OFF", "-Ccmake.build-type=None"]
        quick = [flag.replace("-C", "--config-settings=", 1) for flag in quick]
        jobs = {"CMAKE_BUILD_PARALLEL_LEVEL": os.cpu_count()}
        self.tool(pip[0], "wheel", "--quiet", *quick, ROOT, **jobs)
        (wheel,) = self.folder.glob("braid-*-py3-none-linux_*.whl")
        self.tool(*pip, "install", "--no-index", wheel)
        self.check_installed(self.folder / "venv")
        self.tool(*pip, "uninstall", "--yes", "braid")
        self.assertEqual(
            [path for path in self.folder.glob("venv/**/*braid*") if path.is_file()], []
        )


if __name__ == "__main__":
    unittest.main()
