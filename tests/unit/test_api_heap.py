"""Freed memory goes back to the system. Each case has a process of its own, since the change cannot be undone."""

import subprocess
import sys

from tests.cluster.harness import ROOT

KEPT_AFTER_A_PEAK = """
import sys, psutil
from launcher.frontend import heap

older = [[index] for index in range(10_000)]
if sys.argv[1] == "malloc":
    heap.allocate_objects_with_malloc()
for each in older:  # Blocks of the first allocator can still grow, and be freed.
    each += range(20)
del older
heap.return_free_pages()
before = psutil.Process().memory_info().rss
survivors = [(index, index) for index in range(600_000)][::5000]
heap.return_free_pages()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


def test_a_few_live_objects_do_not_keep_a_peaks_memory():
    usual, changed = (
        int(subprocess.check_output([sys.executable, "-c", KEPT_AFTER_A_PEAK, allocator], cwd=ROOT))
        for allocator in ("usual", "malloc")
    )
    assert changed < usual / 4
