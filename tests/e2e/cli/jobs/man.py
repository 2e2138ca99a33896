"""The man pages say all that --help and braid.h do."""

import re
import unittest

from user import BRAID, ROOT, Case

SOURCES = ROOT / "packaging/man"


class ManPages(Case):
    def render(self, page):
        """As one line of plain text."""
        done = self.braid("-man", "-ww", "-Tascii", "-P-cbou", "-rLL=9999n", page, program="groff")
        self.assertEqual(done.stderr, "")
        return " ".join(done.stdout.split())

    def test_each_command_has_a_page_with_every_line_of_its_help(self):
        self.braid(self.folder, BRAID, program=SOURCES / "from-help")
        commands = re.findall(r"^  ([a-z]+)  ", self.braid("--help").stdout, re.MULTILINE)
        self.assertIn("run", commands)
        for command in commands:
            page = self.render(f"braid-{command}.1")
            text = self.braid(command, "--help", ARGP_HELP_FMT="no-dup-args-note").stdout
            for line in text.replace("`", "").splitlines():
                words = re.sub(r"^(Usage:|  or:|Examples?:)|:$", "", line).split()
                self.assertIn(" ".join(words), page, command)

    def test_a_command_that_fails_leaves_no_overview_for_the_build_to_trust(self):
        broken = self.script("broken", f'[ "$1" != run ] && exec "{BRAID}" "$@"')
        self.braid(self.folder, broken, program=SOURCES / "from-help", status=1)
        self.assertFalse((self.folder / "braid.1").exists())

    def test_each_call_has_a_page_with_its_prototype(self):
        header = (ROOT / "include/braid.h").read_text()
        calls = re.findall(r"^(\w[\w *]*\b(braid\w+)\([^;]*;)", header, re.MULTILINE)
        self.assertEqual({name for _, name in calls}, {page.stem for page in SOURCES.glob("*.3")})
        for prototype, name in calls:
            self.assertIn(" ".join(prototype.split()), self.render(SOURCES / f"{name}.3"))


if __name__ == "__main__":
    unittest.main()
