"""Measure `diagnose` and `fit`: on logs with one planted flaw, on real pushes, and on long logs."""

import math
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO, get_args

import numpy as np
import tyro
from planted import cell
from planted.catalogue import NAMED, Plan, Source, Split, cable_series, offset_series, plans
from planted.logs import write_isaac_logs, write_planar_log
from scipy import stats

from benchmarks.real_pushes import DEFAULT_DATA, PUSHER_RADIUS, import_triangle, log_paths
from phys2real import identify
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError
from phys2real.core.reports import wilson
from phys2real.core.terminal import Progress
from phys2real.estimation.system_id.diagnosis import Diagnosis, diagnose
from phys2real.estimation.system_id.fitting import fit
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.estimation.system_id.twin import Twin
from phys2real.evaluation.logged_trials import open_setup, read_attempts
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import OFFSET_PARTS, pose_error, with_offset


class Counts(NamedTuple):
    """How many logs are made."""

    per_gap: int
    clean: int
    cables: int = 0


COUNTS: dict[Split, dict[Source, Counts]] = {
    "tuning": {"isaaclab": Counts(per_gap=12, clean=24), "cell": Counts(per_gap=5, clean=6, cables=6)},
    "test": {"isaaclab": Counts(per_gap=16, clean=40), "cell": Counts(per_gap=4, clean=16, cables=16)},
}
OTHER_OBJECT = {"tblock": "hammer", "hammer": "tblock"}
OBJECTS = tuple(OTHER_OBJECT)
SERIES_TRIALS = 4
CABLE_TRIALS = 8
WEIGHT_TOLERANCE = 0.15
Part = Literal["planted", "weights", "cables", "offsets", "pushes", "cost"]
UNMEASURED = 999.0
"""The largest error that is reported. It stands for a flaw that was not measured at all, as JSON has no infinity."""


def rate(outcomes: list[bool]) -> dict[str, Any]:
    """How many of the outcomes are true, with the Wilson interval of their share."""
    return {"count": sum(outcomes), "of": len(outcomes), "interval": wilson(sum(outcomes), len(outcomes))}


def fit_twin(logs: list[Path], setup: TrainingSetup) -> Twin:
    attempts, _ = read_attempts(logs, setup)
    twin, _ = fit(attempts, setup, lambda *_: None)
    return twin


def offset_error_mm(offset: Array, plan: Plan) -> float:
    """How far a measured calibration offset is from the planted one, over all of its parts but the yaw."""
    *shifts, _ = offset - plan.offset()
    return 1000 * math.hypot(*shifts)


def examine(log: Path, setup: TrainingSetup) -> Diagnosis:
    attempts, warnings = read_attempts([log], setup)
    return diagnose(attempts, setup, warnings, lambda *_: None)


def seems_of_another_object(log: Path, setup: TrainingSetup) -> bool:
    _, warnings = read_attempts([log], setup)
    return any("another object" in warning for warning in warnings)


def recovery_errors(plan: Plan, found: Diagnosis) -> Iterator[tuple[str, float]]:
    """Yield the name and size of each error in measuring the planted flaw. What was not measured has infinity."""
    alignment = found.analysis.tracker.alignment
    servo = found.analysis.servo
    if plan.kind == "pose_latency":
        yield "pose_latency_ms", 1000 * abs(alignment["latency"].mean - plan.size) if alignment else np.inf
    if plan.kind == "command_latency":
        yield "command_latency_ms", 1000 * abs(servo.latency.mean - plan.size) if servo else np.inf
    if plan.kind in ("offset", "marker"):
        yield "offset_mm", offset_error_mm(alignment.offset, plan) if alignment else np.inf
        if alignment:
            # Where the object hardly turns, a moved tracker and a moved marker are the same thing.
            poses = found.analysis.tracker.tracks[0].pose
            measured = with_offset(poses, alignment.offset)
            planted = with_offset(poses, np.array(plan.offset()))
            distances, _ = pose_error(measured, planted)
            yield "offset_at_logged_poses_mm", 1000 * math.sqrt(np.mean(distances**2))


@dataclass(frozen=True)
class BenchmarkDiagnose:
    """Measure `diagnose` and `fit`. It takes about 40 minutes, most of them in making the logs."""

    logs: Path
    """A folder that keeps the planted logs. Those that it holds are not made again."""
    split: Split = "test"
    """The tolerances were set on `tuning`. `test` has other sizes and seeds."""
    parts: tuple[Part, ...] = get_args(Part)
    """What to measure."""
    data: Path = DEFAULT_DATA
    """The real data sets; see docs/development.md."""

    def run(self, stdout: TextIO) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        print_json(stdout, {part: getattr(self, f"_{part}")() for part in self.parts})

    def _log(self, plan: Plan) -> Path:
        return self.logs / f"{plan.name}.csv"

    def _make_missing_logs(self, source: Source, wanted: list[Plan]) -> None:
        for name in OBJECTS:
            missing = [plan for plan in wanted if plan.object == name and not self._log(plan).exists()]
            if source == "cell":
                for plan in missing:
                    cell.write_log(plan, self.logs)
            elif missing:
                write_isaac_logs(missing, self.logs)

    def _planted(self) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        for source, counts in COUNTS[self.split].items():
            wanted = list(plans(source, self.split, *counts))
            self._make_missing_logs(source, wanted)
            scores[source] = self._score(source, wanted)
        return scores

    def _weights(self) -> dict[str, Any]:
        """The mass times friction that `identify` finds in each clean log of the cell, over the true one."""
        clean = [plan for plan in plans("cell", self.split, *COUNTS[self.split]["cell"]) if plan.gap is None]
        self._make_missing_logs("cell", clean)
        ratios = []
        for plan in clean:
            with tempfile.TemporaryDirectory() as out:
                found = identify(plan.object, self._log(plan), out=out).mass_times_friction
            ratios.append(round(found.mean / (plan.mass * plan.table_friction), 3) if found else None)
        return {"ratios": ratios, "near": rate([abs((ratio or 0) - 1) <= WEIGHT_TOLERANCE for ratio in ratios])}

    def _cables(self) -> list[dict[str, Any]]:
        """How `fit` and its learned correction do on each series, with a cable and without."""
        figures = []
        for series in cable_series(self.split, CABLE_TRIALS):
            self._make_missing_logs("cell", series)
            twin = fit_twin([self._log(plan) for plan in series], open_setup(series[0].object))
            figures.append({"cable": series[0].size, **twin.model_dump()["prediction"]})
        return figures

    def _offsets(self) -> dict[str, Any]:
        """The error of `fit` [mm], for each series."""
        errors: dict[str, list[float]] = {}
        for source in COUNTS[self.split]:
            all_series = list(offset_series(source, SERIES_TRIALS))
            self._make_missing_logs(source, [plan for series in all_series for plan in series])
            errors[source] = []
            for series in all_series:
                twin = fit_twin([self._log(plan) for plan in series], open_setup(series[0].object))
                offset = np.array([getattr(twin, name).mean for name in OFFSET_PARTS])
                errors[source].append(round(offset_error_mm(offset, series[0]), 1))
        return errors

    def _score(self, source: Source, made: list[Plan]) -> dict[str, Any]:
        """Diagnose the log of each plan, and hold the verdicts against what was planted."""
        setups = {name: open_setup(name) for name in OBJECTS}
        verdicts = {}
        named: dict[str, list[bool]] = {}
        errors: dict[str, list[float]] = {}
        with Progress() as progress:
            for plan in made:
                found = examine(self._log(plan), setups[plan.object])
                verdicts[plan] = found.gap
                if plan.kind in NAMED:
                    outside = [each.name for each in found.measurements if each.is_out]
                    named.setdefault(f"{plan.kind} {plan.size:g}", []).append(NAMED[plan.kind] in outside)
                for name, error in recovery_errors(plan, found):
                    errors.setdefault(name, []).append(round(min(error, UNMEASURED), 1))
                progress.show(source, len(verdicts), len(made))

        counted = [plan for plan in made if plan.kind not in NAMED]
        clean = [plan for plan in made if plan.gap is None]
        wrong = [plan for plan in counted if verdicts[plan] != plan.gap]
        with_other_object = (
            seems_of_another_object(self._log(plan), setups[OTHER_OBJECT[plan.object]]) for plan in clean
        )
        return {
            "right_gap": rate([verdicts[plan] == plan.gap for plan in counted if plan.gap]),
            "false_alarms": rate([verdicts[plan] is not None for plan in clean]),
            "confusion": Counter(f"{plan.gap} as {verdicts[plan]}" for plan in counted),
            "wrong": {f"{plan.name} {plan.size:g}": verdicts[plan] for plan in wrong},
            "named": {name: rate(outcomes) for name, outcomes in named.items()},
            "recovery_errors": {name: sorted(values) for name, values in errors.items()},
            "other_object_reported": rate(list(with_other_object)),
        }

    def _pushes(self) -> dict[str, Any]:
        """How well a twin of each real log predicts its pushes, and a sign test over all of them."""
        with tempfile.TemporaryDirectory() as folder:
            import_triangle(self.data, Path(folder))
            setup = open_setup(folder, PUSHER_RADIUS)
        figures = {log.stem: fit_twin([log], setup).model_dump()["prediction"] for log in log_paths(self.data)}
        better = sum(prediction["better"] for prediction in figures.values())
        pushes = sum(prediction["pushes"] for prediction in figures.values())
        return figures | {"all": {"better": better, "of": pushes, "p": stats.binomtest(better, pushes).pvalue}}

    def _cost(self) -> dict[str, Any]:
        """The time and memory of the whole `diagnose` command, with its start-up and its report, on long logs."""
        figures = {}
        for minutes in (1, 10, 40):
            plan = Plan(f"long-{minutes}", "control", "pose_latency", 0.15, "tblock", 9000)
            if not self._log(plan).exists():
                write_planar_log(plan, self.logs, 60 * minutes)
            with tempfile.TemporaryDirectory() as out:
                command = [sys.executable, "-m", "phys2real", "diagnose", "tblock", str(self._log(plan)), "--out", out]
                began = time.perf_counter()
                peak = _peak_gigabytes(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            figures[f"{minutes} min"] = {"seconds": time.perf_counter() - began, "gigabytes": peak}
        return figures


def _peak_gigabytes(child: subprocess.Popen[bytes]) -> float:
    """Wait for the child, and watch its memory. Its resource usage would count this process, which forked it."""
    kilobytes = 0
    while child.poll() is None:
        for line in Path(f"/proc/{child.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                kilobytes = int(line.split()[1])
        time.sleep(0.05)
    if child.returncode:
        raise InputError("`diagnose` failed on a long log.")
    return kilobytes / 1e6


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkDiagnose, args=arguments, prog=program))
