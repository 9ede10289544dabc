"""Measure `diagnose` and `fit`: on logs with one planted flaw, on real pushes, and on long logs."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np
import tyro
from scipy import stats

from benchmarks.filter import MASS, PUSHER_RADIUS
from benchmarks.planted import cell, isaac, planar
from benchmarks.planted.catalogue import Plan, Source, Split, offset_series, plans
from phys2real.cli.main import execute
from phys2real.cli.output import print_json
from phys2real.errors import InputError
from phys2real.geometry.offsets import OFFSET_PARTS, with_offset
from phys2real.intervals import wilson
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.terminal import Progress
from phys2real.twin.attempts import read_attempts
from phys2real.twin.diagnosis import Diagnosis, diagnose
from phys2real.twin.fitting import fit
from phys2real.twin.training_setup import TrainingSetup

COUNTS: dict[Split, dict[Source, tuple[int, int]]] = {
    # logs for each gap, and clean ones
    "tuning": {"isaaclab": (12, 24), "cell": (5, 6)},
    "test": {"isaaclab": (16, 40), "cell": (10, 20)},
}
OBJECTS = ("tblock", "hammer")
SERIES_TRIALS = 4


def rate(outcomes: list[bool]) -> dict[str, Any]:
    return {"count": sum(outcomes), "of": len(outcomes), "interval": wilson(sum(outcomes), len(outcomes))}


def examine(log: Path, setup: TrainingSetup) -> Diagnosis | None:
    """None if it is taken for a log of another object."""
    try:
        attempts, warnings = read_attempts([log], setup)
    except InputError as error:
        if "another object" not in str(error):
            raise
        return None
    return diagnose(attempts, setup, warnings, lambda *_: None)


def recovery_errors(plan: Plan, found: Diagnosis | None) -> Iterator[tuple[str, float]]:
    """In ms and mm. What was not measured at all is infinitely far off."""
    alignment, servo = (found.analysis.geometry.alignment, found.analysis.servo) if found else (None, None)
    if plan.kind == "pose_latency":
        yield "pose_latency_ms", 1000 * abs(alignment["latency"].mean - plan.size) if alignment else np.inf
    if plan.kind == "command_latency":
        yield "command_latency_ms", 1000 * abs(servo.latency.mean - plan.size) if servo else np.inf
    if plan.kind in ("offset", "marker"):
        error = np.linalg.norm((alignment.offset - plan.offset())[:4]) if alignment else np.inf
        yield "offset_mm", 1000 * float(error)
        if found and alignment:
            # Where the object hardly turns, a moved tracker and a moved marker are the same thing.
            poses = found.analysis.geometry.tracks[0].pose
            misses = with_offset(poses, alignment.offset) - with_offset(poses, np.array(plan.offset()))
            yield "offset_at_logged_poses_mm", 1000 * math.sqrt(np.mean(np.sum(misses[:, :2] ** 2, axis=1)))


@dataclass(frozen=True)
class BenchmarkDiagnose:
    """It takes about 40 minutes, most of them in making the logs."""

    logs: Path
    """A folder that keeps the planted logs. Those that it holds are not made again."""
    split: Split = "test"
    """The tolerances were set on `tuning`. `test` has other sizes and seeds."""
    parts: tuple[Literal["planted", "offsets", "pushes", "cost"], ...] = ("planted", "offsets", "pushes", "cost")
    """What to measure."""
    data: Path = Path(os.environ.get("PHYS2REAL_DATA", Path(__file__).parents[3] / "shared/data"))
    """The real data sets; see docs/development.md."""

    def run(self, stdout: TextIO) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        print_json(stdout, {part: getattr(self, f"_{part}")() for part in self.parts})

    def _log(self, plan: Plan) -> Path:
        return self.logs / f"{plan.name}.csv"

    def _made(self, source: Source, wanted: list[Plan]) -> list[Plan]:
        for name in OBJECTS:
            missing = [plan for plan in wanted if plan.object == name and not self._log(plan).exists()]
            if missing and source == "isaaclab":
                isaac.write_logs(missing, self.logs)
            for plan in missing if source == "cell" else ():
                cell.write_log(plan, self.logs)
        return wanted

    def _planted(self) -> dict[str, Any]:
        wanted = {source: list(plans(source, self.split, *counts)) for source, counts in COUNTS[self.split].items()}
        return {source: self._score(source, self._made(source, each)) for source, each in wanted.items()}

    def _offsets(self) -> dict[str, Any]:
        """The error of `fit` [mm], for each series."""
        errors: dict[str, list[float]] = {}
        for source in COUNTS[self.split]:
            every = list(offset_series(source, SERIES_TRIALS))
            self._made(source, [plan for series in every for plan in series])
            for series in every:
                setup = TrainingSetup.open(series[0].object)
                twin, _ = fit(read_attempts(list(map(self._log, series)), setup)[0], setup, lambda *_: None)
                misses = np.subtract([getattr(twin, name).mean for name in OFFSET_PARTS], series[0].offset())
                errors.setdefault(source, []).append(round(1000 * math.hypot(*misses[:4]), 1))
        return errors

    def _score(self, source: Source, made: list[Plan]) -> dict[str, Any]:
        setups, named = {name: TrainingSetup.open(name) for name in OBJECTS}, {}
        errors: dict[str, list[float]] = {}
        with Progress() as progress:
            for plan in made:
                found = examine(self._log(plan), setups[plan.object])
                named[plan] = found.gap if found else "another object"
                for name, error in recovery_errors(plan, found):
                    errors.setdefault(name, []).append(round(min(error, 999.0), 1))
                progress.show(source, len(named), len(made))
        apart = [plan for plan in made if plan.kind == "rod_friction"]
        counted, clean = [plan for plan in made if plan not in apart], [plan for plan in made if plan.gap is None]
        swapped = (examine(self._log(plan), setups[OBJECTS[plan.object == OBJECTS[0]]]) for plan in clean)
        return {
            "right_gap": rate([named[plan] == plan.gap for plan in counted if plan.gap]),
            "false_alarms": rate([named[plan] is not None for plan in clean]),
            "confusion": Counter(f"{plan.gap} as {named[plan]}" for plan in counted),
            "wrong": {f"{plan.name} {plan.size:g}": named[plan] for plan in counted if named[plan] != plan.gap},
            "rod_friction": Counter(f"{plan.size:g} as {named[plan]}" for plan in apart),
            "recovery_errors": {name: sorted(values) for name, values in errors.items()},
            "other_object_reported": rate([found is None for found in swapped]),
        }

    def _pushes(self) -> dict[str, Any]:
        if not (mesh := self.data / "pushes/triangle.stl").is_file():
            raise InputError(f"{self.data} does not hold the real data sets. See docs/development.md.")
        with tempfile.TemporaryDirectory() as folder:
            import_mesh(mesh, Path(folder), "triangle", MASS, keep_frame=True)
            setup = TrainingSetup.open(folder, PUSHER_RADIUS)
        figures: dict[str, Any] = {}
        for log in sorted(mesh.parent.glob("*.csv")):
            twin, _ = fit(read_attempts([log], setup)[0], setup, lambda *_: None)
            figures[log.stem] = twin.model_dump()["prediction"]
        better, pushes = (sum(each[key] for each in figures.values()) for key in ("better", "pushes"))
        return figures | {"all": {"better": better, "of": pushes, "p": stats.binomtest(better, pushes).pvalue}}

    def _cost(self) -> dict[str, Any]:
        """Of the whole command, with its start-up and its report."""
        figures = {}
        for minutes in (1, 10, 40):
            plan = Plan(f"long-{minutes}", "control", "pose_latency", 0.15, "tblock", 9000)
            if not self._log(plan).exists():
                planar.write_log(plan, self.logs, 60 * minutes)
            with tempfile.TemporaryDirectory() as out:
                command = [sys.executable, "-m", "phys2real", "diagnose", "tblock", str(self._log(plan)), "--out", out]
                began, child = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
                peak = _peak_memory(child)
            figures[f"{minutes} min"] = {"seconds": time.perf_counter() - began, "gigabytes": peak}
        return figures


def _peak_memory(child: subprocess.Popen[bytes]) -> float:
    """Waits for it. Its resource usage would also count this process, from which it was forked."""
    kilobytes = 0
    while child.poll() is None:
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        kilobytes = next((int(line.split()[1]) for line in lines if line.startswith("VmHWM")), kilobytes)
        time.sleep(0.05)
    if child.returncode:
        raise InputError("`diagnose` failed on a long log.")
    return kilobytes / 1e6


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkDiagnose, args=arguments, prog=program))
