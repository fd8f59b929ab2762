"""The pages for users stay short enough to read, and name every variable of ours."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[2]
MOST_WORDS = 18_000


class Manual(unittest.TestCase):
    def test_the_pages_for_users_are_within_their_limit(self):
        """Words are counted as by `wc -w`. `docs/internals/` has no limit."""
        words = {page.name: len(page.read_text().split()) for page in ROOT.glob("docs/*.md")}
        self.assertIn("tutorial.md", words)
        self.assertLessEqual(sum(words.values()), MOST_WORDS, words)

    def test_one_page_has_every_variable_of_ours_that_another_names(self):
        def variables(page):
            return set(re.findall(r"\bMSCCL_[A-Z_]+", page.read_text()))

        named = {name for page in ROOT.glob("docs/*.md") for name in variables(page)}
        # These steer the project's own tests.
        named -= {"MSCCL_SOAK_CALLS"}
        self.assertEqual(named - variables(ROOT / "docs/variables.md"), set())
