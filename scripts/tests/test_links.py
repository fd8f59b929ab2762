"""Every link within the repository's Markdown leads to a file, and to a heading if it names one."""

import re
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[2]
CODE = re.compile(r"^```.*?^```|`[^`\n]*`", re.DOTALL | re.MULTILINE)
BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", CODE.sub("", page.read_text())):
        if "://" in link:
            continue
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


class Links(unittest.TestCase):
    def test_all_lead_somewhere(self):
        pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("editors/*/*.md")]
        self.assertGreater(len(pages), 20)
        broken = {str(it.relative_to(ROOT)): links for it in pages if (links := broken_links(it))}
        self.assertEqual(broken, {})

    def test_a_missing_file_or_heading_is_found(self):
        with tempfile.TemporaryDirectory() as folder:
            page = Path(folder) / "page.md"
            page.write_text("# `A` b's\n[1](#a-bs) [2](page.md#b) [3](gone.md) `x[4](y)`\n")
            self.assertEqual(broken_links(page), ["page.md#b", "gone.md"])
