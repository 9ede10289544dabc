"""The check's one file, in Markdown. It holds no environment variable, and nothing of the user's home but `~`."""

import json
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.gpu.finding import Figures
from benchmarks.gpu.programs import CHECKOUT
from benchmarks.machine import describe_cpu
from phys2real.core.text import printable

PACKAGES = ("torch", "warp-lang", "rsl-rl-lib", "isaaclab", "newton", "mujoco-warp", "onnxruntime", "numpy")
OUTPUT_LINES = 60
"""So many of a part's last lines are kept, if it does not pass."""
_GPU_FIELDS = "name,driver_version,compute_cap,memory.total,memory.used"


class Outcome(NamedTuple):
    status: Literal["passed", "FAILED", "skipped"]
    reason: str = ""
    seconds: float = 0.0
    figures: Figures | None = None
    output: str = ""


def describe_machine() -> dict[str, str]:
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()}
    return {
        "GPU (name, driver, compute capability, memory, of which in use)": _output_of(
            "nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader"
        ),
        "CPU": describe_cpu(),
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Commit": _output_of("git", "-C", str(CHECKOUT), "describe", "--always", "--dirty"),
        "Packages": ", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES),
    }


def _output_of(*command: str) -> str:
    try:
        return "; ".join(
            subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=30).splitlines()
        )
    except (OSError, subprocess.SubprocessError):
        return f"unknown ({command[0]} does not answer)"


def markdown(machine: dict[str, str], device: str, outcomes: dict[str, Outcome]) -> str:
    lines = [f"# Phys2Real on {device}", "", "Every figure is simulated. docs/gpu.md says what each part must meet."]
    lines += ["On the CPU, `parity` compares it with itself, and sizes are smaller.", ""] if device == "cpu" else [""]
    lines += [f"- **{name}:** {value}" for name, value in machine.items()]
    lines += ["", "| Part | Result | Time | Why |", "|---|---|---|---|"]
    lines += [f"| {name} | {each.status} | {each.seconds:.0f} s | {each.reason} |" for name, each in outcomes.items()]
    for name, outcome in outcomes.items():
        blocks = [] if outcome.figures is None else [_figures(outcome.figures)]
        if outcome.status == "FAILED" and outcome.output.strip():
            blocks.append("\n".join(map(printable, outcome.output.splitlines()[-OUTPUT_LINES:])))
        if blocks:
            lines += ["", f"## {name}", *(f"\n````\n{block}\n````" for block in blocks)]
    text = "\n".join(lines) + "\n"
    return re.sub(re.escape(str(Path.home())) + r"(?=/)", "~", text)


def _figures(figures: Figures) -> str:
    """A line for each entry, with numbers cut to four digits."""
    rounded = json.loads(json.dumps(figures), parse_float=lambda number: float(f"{float(number):.4g}"))
    return "\n".join(f"{name}: {json.dumps(value)}" for name, value in rounded.items())
