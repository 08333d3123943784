import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from dsemiboost.execution import allocator

def count_page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        bytearray(2**20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

allocator.RETENTION_SECONDS = 0.5
allocator.retain_freed_memory()
retained = count_page_faults()
with allocator._retention_lock:
    print(retained, count_page_faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallopt is glibc's")
def test_freed_memory_is_reused_until_the_timer_fires():
    environment = {**os.environ, "MALLOC_TRIM_THRESHOLD_": "65536"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
    retained, restored = map(int, output.split())
    assert restored > 5 * retained
