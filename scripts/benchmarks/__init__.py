"""The benchmarks that `scripts/benchmark.py` runs, and the code that supports them.

They share some generated inputs with the tests, such as logs with a planted flaw, and import those from tests/support.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests/support"))
