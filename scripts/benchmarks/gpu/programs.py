"""The parts that are other programs of the project."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu.finding import Figures, require

CHECKOUT = Path(__file__).resolve().parents[3]


def cuda_tests(device: str) -> Figures:
    """The tests that are skipped without a GPU. Among them is the default plan, which goes on to Isaac Lab."""
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-q", "--tb=short", "--no-header"]
    done = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout)
    figures = {"summary": done.stdout.strip().rpartition("\n")[2]}
    require(done.returncode == 0, "some fail", figures)
    return figures


def benchmark(device: str) -> Figures:
    command = [sys.executable, "scripts/benchmark.py", "--device", device.partition(":")[0], "--json"]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT))
