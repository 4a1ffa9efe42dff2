"""What a process holds of the machine."""

import subprocess
import sys

HOLES = """
import sys
from shardwalk.machine import memory_status, reuse_freed_memory

reuse_freed_memory()
before = memory_status("RssAnon")
buffers = [b"x" * (4 << 20) for _ in range(25)]
# The last stays, so that the freed space is a hole and not the heap's end.
del buffers[:-1]
reuse_freed_memory(float(sys.argv[1]))
print((memory_status("RssAnon") - before) >> 20)
"""


def test_freed_pages_are_kept_until_a_trim_is_due():
    kept, trimmed = (
        int(subprocess.check_output([sys.executable, "-c", HOLES, seconds]))
        for seconds in ("1000", "0")
    )
    assert kept > 90 and trimmed < 10
