"""`scripts/check_gpu`: run each part in a process of its own, whatever became of the others, and write one report."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TextIO

import tyro

from benchmarks.gpu.programs import CHECKOUT
from benchmarks.gpu.report import Outcome, describe_machine, markdown
from phys2real.commands.main import execute
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import require_new_file, write_whole
from phys2real.core.terminal import note


class Part(NamedTuple):
    function: str
    """`module:function`, which takes the device."""
    seconds: float
    """It is ended after this long on a GPU."""
    is_planar: bool = True
    takes_batch_size: bool = False


PARTS = {
    "parity": Part("benchmarks.gpu.agreement:parity", 75),
    "graphs": Part("benchmarks.gpu.agreement:graphs", 75),
    "sizes": Part("benchmarks.gpu.throughput:batch_sizes", 75),
    "train": Part("benchmarks.gpu.throughput:train", 135, takes_batch_size=True),
    "any": Part("benchmarks.gpu.throughput:any_shape", 105, takes_batch_size=True),
    "isaaclab": Part("benchmarks.gpu.franka:many_environments", 1800, is_planar=False),
    "tests": Part("benchmarks.gpu.programs:cuda_tests", 2400, is_planar=False),
    "benchmark": Part("benchmarks.gpu.programs:benchmark", 2400, is_planar=False),
}
"""The limits of the planar ones add up to less than 8 minutes."""
STOPPED = "it was stopped by hand"
CPU_PATIENCE = 5
"""On the CPU, a part may take this many times as long."""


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

    def run(self, stdout: TextIO) -> None:
        if unknown := [name for name in self.parts if name not in PARTS]:
            raise InputError(f"There is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}.")
        path = self.out or _free_name()
        require_new_file(path)
        machine = describe_machine() | {"Options": str(replace(self, out=None)).removeprefix(type(self).__name__)}
        chosen = [
            name for name in PARTS if name in (self.parts or PARTS) and (PARTS[name].is_planar or not self.planar)
        ]
        outcomes = dict.fromkeys(chosen, Outcome("skipped", "it had not been reached"))
        path.parent.mkdir(parents=True, exist_ok=True)

        def save() -> None:
            write_whole(path, markdown(machine, self.device, outcomes).encode())

        if problem := self._problem():
            outcomes = {"CUDA": Outcome("FAILED", problem)}
            save()
            raise Phys2RealError(f"{problem} To try the check on the CPU, add --device cpu. Report: {path}")
        note(f"The report is {path}. It is brought up to date after each part.")
        for name in chosen:
            note(f"Checking: {name}")
            outcomes[name] = Outcome("FAILED", "it was running when this was written")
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
        from phys2real.sim.devices import cuda_problem

        problem = None if self.device == "cpu" else cuda_problem()
        return problem and f"CUDA cannot be used, as {problem.cause}. Remedy: {problem.remedy}."

    def _outcome(self, part: Part, earlier: dict[str, Outcome]) -> Outcome:
        if not part.is_planar and find_spec("isaaclab") is None:
            return Outcome("skipped", "Isaac Lab is not installed")
        arguments: dict[str, Any] = {"device": self.device}
        if part.takes_batch_size and (sizes := earlier.get("sizes")) and sizes.figures:
            arguments["num_envs"] = sizes.figures["num_envs"]
        limit = part.seconds * (CPU_PATIENCE if self.device == "cpu" else 1)
        return run_part(part.function, arguments, limit)


def run_part(function: str, arguments: dict[str, Any], limit: float) -> Outcome:
    """Call `module:function` in a new process, which a fault of the GPU may crash or hang. `limit` is in seconds."""
    search_path = os.pathsep.join(filter(None, [str(CHECKOUT / "scripts"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "PHYS2REAL_DEBUG": "1", "PYTHONFAULTHANDLER": "1"}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+", errors="replace") as log:
        result_file = Path(folder, "result.json")
        command = [sys.executable, "-u", "-m", f"{__package__}.part", function, str(result_file), json.dumps(arguments)]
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
        return Outcome(
            "FAILED" if fault else "passed", fault, time.monotonic() - began, result.get("figures"), log.read()
        )


def _free_name() -> Path:
    path = Path("gpu-report.md")
    number = 1
    while os.path.lexists(path):
        number += 1
        path = Path(f"gpu-report-{number}.md")
    return path


if __name__ == "__main__":
    config = (tyro.conf.FlagCreatePairsOff,)
    sys.exit(execute(lambda: tyro.cli(CheckGpu, prog="scripts/check_gpu", config=config)))
