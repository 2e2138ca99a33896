"""`bench/figures --draw` rewrites the figures that it is given, and keeps the rest."""

import json
import shutil
import tempfile
import unittest
from pathlib import Path

from command import Case

ROOT = Path(__file__).resolve().parents[2]


def part(*lines):
    return {"machine": "a test", "date": "2000-01-01", "lines": lines}


def product(beside):
    return {"pytorch": part({"product": "Braid", "alone": 100, "beside": beside, "covered": True})}


class Drawing(Case):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        for name in ("performance.md", "extras.md"):
            shutil.copy(ROOT / "docs" / name, self.folder)
        self.page = self.folder / "performance.md"

    def draw(self, parts, **expected):
        file = self.folder / "new.json"
        file.write_text(json.dumps(parts))
        self.braid("--page", self.page, "--draw", file, program=ROOT / "bench/figures", **expected)
        return self.page.read_text()

    def test_a_part_stands_until_it_is_measured_again(self):
        self.assertIn("| Braid | 100 | 61 | 61% |", self.draw(product(61)))
        self.assertIn("| Braid | 100 | 61 | 61% |", self.draw({"floors": part()}))
        page = self.draw(product(62))
        self.assertIn("| Braid | 100 | 62 | 62% |", page)
        self.assertIn("`floors`, `pytorch`", page)

    def test_no_figures_leave_the_page_alone(self):
        before = self.page.read_text()
        self.assertEqual(self.draw({}, status=1, says="no figures to draw"), before)


if __name__ == "__main__":
    unittest.main()
