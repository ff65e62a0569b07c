"""`flashpool bench` with flashpool and torch held to AVX2: `python -m benchmarks.avx2 ...`."""

import os
import sys

from flashpool.cli import main
from flashpool.cpu.host import Host

if __name__ == "__main__":
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"  # torch reads it at its first operation
    haswell = Host(Host.detect().triple, "haswell", frozenset({"avx", "avx2", "f16c", "fma"}))
    Host.detect = lambda: haswell
    main(["bench", *sys.argv[1:]])
