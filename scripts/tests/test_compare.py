"""compare.py on the CPU back end, beside a library that is wrong, hangs and fails on purpose."""

import csv
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
LIBRARY = ROOT / "target/debug/deps/libnccl.so"


def compare(*words):
    command = [sys.executable, ROOT / "scripts/compare.py", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Compare(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.table = self.folder / "times.csv"

    def measure(self, peer, options, status):
        fixed = ["run", "--cpu", "--modes", "eager", "--library", LIBRARY, "-o", self.table]
        # On a busy machine a call can take tens of milliseconds, and no time is judged here.
        ended = compare(*fixed, "--calls", "1", "--peer", peer, *options.split())
        self.assertEqual(ended.returncode, status, ended.stdout + ended.stderr)
        return list(csv.DictReader(self.table.read_text().splitlines()))

    def test_every_combination_is_right_and_one_is_drawn(self):
        options = "--ranks 3 --dtypes f32 bf16 --placements out in --sizes 1K 3000"
        rows = self.measure(LIBRARY, options, status=0)
        self.assertEqual([row["wrong"] for row in rows], ["0"] * (3 * 2 * 7 * 2))

        plot = self.folder / "plot.svg"
        ended = compare("plot", self.table, "-o", plot, "--ranks", "3", "--mode", "eager")
        self.assertEqual(ended.returncode, 0, ended.stderr)
        words = set(ElementTree.parse(plot).getroot().itertext())
        self.assertLessEqual({"All-to-all", "1K", "msccl", "NCCL 2.32.7, symmetric windows"}, words)
        self.assertIn("has no times", compare("plot", self.table, "-o", plot).stderr)

    def test_a_faulty_series_is_reported_and_the_next_still_runs(self):
        peer = self.folder / "faulty.so"
        build = ["cc", "-shared", "-fPIC", f"-I{ROOT}/executor/nccl/include", HERE / "faulty.c"]
        subprocess.run([*build, "-o", peer], check=True)
        options = "--ranks 1 --sizes 64 128 --peer-buffers plain --timeout 10"
        rows = self.measure(peer, options, status=1)
        self.assertEqual(
            [(row["collective"], row["status"], row["wrong"]) for row in rows[8:]],
            [
                ("allreduce", "wrong", "2"),
                ("allreduce", "wrong", "2"),
                ("alltoall", "timeout", ""),
                ("alltoall", "skipped", ""),
                ("allgather", "failed", ""),
                ("allgather", "skipped", ""),
                ("reducescatter", "ok", "0"),
                ("reducescatter", "ok", "0"),
            ],
        )
