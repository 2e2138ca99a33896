"""Every link in the project's Markdown leads to a file, and to a heading that it has."""

import re
import unittest

from user import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def links_of(page):
    """Yields each link's file, and its anchor or ""."""
    for link in re.findall(r"\]\(((?!https?:)[^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


class Manual(unittest.TestCase):
    def test_no_link_is_broken(self):
        for page in PAGES:
            for file, anchor in links_of(page):
                with self.subTest(page=page.name, file=file.name, anchor=anchor):
                    self.assertTrue(file.exists())
                    if anchor:
                        self.assertIn(anchor, anchors_of(file))

    def test_every_page_is_linked_from_another(self):
        linked = {file for page in PAGES for file, _ in links_of(page) if file != page}
        self.assertEqual(set(PAGES) - linked - {ROOT / "README.md"}, set())


if __name__ == "__main__":
    unittest.main()
