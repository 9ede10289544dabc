"""`scripts/check_gpu`: check training on this machine's GPU, and write one report in Markdown.

Each part runs in a process of its own, with a time limit, so a crash or a hang fails only that part. The report holds
no environment variable, and shows the user's home folder as `~`, so it can be attached to a bug report as it is.
"""

import contextlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TextIO

import tyro

from benchmarks.gpu import CHECKOUT, Figures
from benchmarks.machine import describe_cpu
from phys2real.commands.main import execute
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import require_new_file, write_whole
from phys2real.core.terminal import note
from phys2real.core.text import printable


class CheckPart(NamedTuple):
    """How one part is run."""

    function: str
    """Its function in `benchmarks.gpu.parts`."""
    seconds: float
    """Its time limit on a GPU."""
    is_planar: bool = True
    """Whether it works without Isaac Lab."""
    takes_batch_size: bool = False
    """Whether it is given the `num_envs` that the part `sizes` suggests."""


PARTS = {
    "parity": CheckPart("parity", 75),
    "graphs": CheckPart("graphs", 75),
    "sizes": CheckPart("batch_sizes", 75),
    "train": CheckPart("train", 135, takes_batch_size=True),
    "any": CheckPart("any_shape", 105, takes_batch_size=True),
    "isaaclab": CheckPart("isaac_lab", 1800, is_planar=False),
    "tests": CheckPart("cuda_tests", 2400, is_planar=False),
    "benchmark": CheckPart("benchmark", 2400, is_planar=False),
}
"""The time limits of the planar parts add up to less than 8 minutes."""
STOPPED = "it was stopped by hand"


class PartOutcome(NamedTuple):
    """How one part ended."""

    status: Literal["passed", "FAILED", "skipped"]
    reason: str = ""
    seconds: float = 0.0
    figures: Figures | None = None
    output: str = ""


def _option(metavar: str, help: str) -> Any:
    return tyro.conf.arg(metavar=metavar, help=help, help_behavior_hint="")


@dataclass(frozen=True)
class CheckGpu:
    """Check that training works on this machine's GPU, measure it, and write one file that is fit for a bug report."""

    planar: bool = False
    """Only the planar engine's parts. They take under 8 minutes, and need neither Isaac Lab nor USD."""
    parts: Annotated[tuple[str, ...], _option("PART...", f"Only these, of: {', '.join(PARTS)}. (default: all)")] = ()
    out: Annotated[Path | None, _option("FILE", "A new file. (default: gpu-report.md, or the next free number)")] = None
    device: Literal["cuda", "cpu"] = "cuda"
    """With cpu, the check itself can be tried without a GPU."""
    patience: Annotated[float | None, _option("X", "Multiply each time limit by X. (default: 1, or 5 on the CPU)")] = (
        None
    )

    def run(self, stdout: TextIO) -> None:
        if self.patience is not None and not 0 < self.patience <= 1000:
            raise InputError("--patience must be above 0, and at most 1,000.")
        if unknown := [name for name in self.parts if name not in PARTS]:
            raise InputError(f"There is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}.")
        path = self.out or _free_name()
        require_new_file(path)
        machine = _describe_machine() | {"Options": str(replace(self, out=None)).removeprefix(type(self).__name__)}
        chosen = [
            name for name in PARTS if name in (self.parts or PARTS) and (PARTS[name].is_planar or not self.planar)
        ]
        outcomes = dict.fromkeys(chosen, PartOutcome("skipped", "it had not been reached"))
        path.parent.mkdir(parents=True, exist_ok=True)

        def save() -> None:
            write_whole(path, _report(machine, self.device, outcomes).encode())

        if problem := self._problem():
            outcomes = {"CUDA": PartOutcome("FAILED", problem)}
            save()
            raise Phys2RealError(f"{problem} To try the check on the CPU, add --device cpu. Report: {path}")
        note(f"The report is {path}. It is brought up to date after each part.")
        for name in chosen:
            note(f"Checking: {name}")
            outcomes[name] = PartOutcome("FAILED", "it was running when this was written")
            save()
            outcomes[name] = outcome = self._outcome(PARTS[name], outcomes)
            save()
            if outcome.reason == STOPPED:
                raise Phys2RealError(f"Stopped in the part {name}. {path} has its last output.")
            print(
                f"{name}: {outcome.status} in {outcome.seconds:.0f} s. {outcome.reason}".strip(),
                file=stdout,
                flush=True,
            )
        print(f"Report: {path}", file=stdout)
        if failed := [name for name, outcome in outcomes.items() if outcome.status == "FAILED"]:
            raise Phys2RealError(f"Failed: {', '.join(failed)}. Attach {path} to a bug report.")

    def _problem(self) -> str | None:
        if self.device == "cpu":
            return None
        from phys2real.sim.devices import cuda_problem

        problem = cuda_problem()
        return problem and f"CUDA cannot be used, as {problem.cause}. Remedy: {problem.remedy}."

    def _outcome(self, part: CheckPart, earlier: dict[str, PartOutcome]) -> PartOutcome:
        if not part.is_planar and find_spec("isaaclab") is None:
            return PartOutcome("skipped", "Isaac Lab is not installed")
        arguments: dict[str, Any] = {"device": self.device}
        if part.takes_batch_size and (sizes := earlier.get("sizes")) and sizes.figures:
            arguments["num_envs"] = sizes.figures["num_envs"]
        patience = self.patience or (5 if self.device == "cpu" else 1)
        return _run_part(part.function, arguments, part.seconds * patience)


def _run_part(function: str, arguments: dict[str, Any], limit: float) -> PartOutcome:
    """Call a part's function in a new process, which a fault of the GPU may crash or hang. `limit` is in seconds."""
    search_path = os.pathsep.join(filter(None, [str(CHECKOUT / "scripts"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "PHYS2REAL_DEBUG": "1", "PYTHONFAULTHANDLER": "1"}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+", errors="replace") as log:
        result_file = Path(folder, "result.json")
        command = [
            sys.executable,
            "-u",
            "-m",
            f"{__package__}.parts",
            function,
            str(result_file),
            json.dumps(arguments),
        ]
        began = time.monotonic()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            status = process.wait(limit)
            crash = f"its process ended with the status {status}"
        except subprocess.TimeoutExpired:
            crash = f"it had not ended after {limit:g} s"
        except KeyboardInterrupt:
            crash = STOPPED
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
            process.wait()
        result: dict[str, Any] = json.loads(result_file.read_text()) if result_file.exists() else {"fault": crash}
        log.seek(0)
        fault = result.get("fault", "")
        return PartOutcome(
            "FAILED" if fault else "passed", fault, time.monotonic() - began, result.get("figures"), log.read()
        )


def _free_name() -> Path:
    path = Path("gpu-report.md")
    number = 1
    while os.path.lexists(path):
        number += 1
        path = Path(f"gpu-report-{number}.md")
    return path


PACKAGES = ("torch", "warp-lang", "rsl-rl-lib", "isaaclab", "newton", "mujoco-warp", "onnxruntime", "numpy")
OUTPUT_LINES = 60
"""The report keeps this many of the last lines that a failed part printed."""
_GPU_FIELDS = "name,driver_version,compute_cap,memory.total,memory.used"


def _describe_machine() -> dict[str, str]:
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


def _report(machine: dict[str, str], device: str, outcomes: dict[str, PartOutcome]) -> str:
    lines = [
        f"# Phys2Real on {device}",
        "",
        "Every figure is simulated. scripts/benchmarks/gpu/parts.py defines each part.",
    ]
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


if __name__ == "__main__":
    config = (tyro.conf.FlagCreatePairsOff,)
    sys.exit(execute(lambda: tyro.cli(CheckGpu, prog="scripts/check_gpu", config=config)))
