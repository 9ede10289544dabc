"""Measure `diagnose` on simulated logs with one planted flaw each, and the weight that `identify` finds in clean ones.

The split `tuning` is where the tolerances of `diagnose` were set, so run this after changing any of them.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO, get_args

import numpy as np
import tyro
from planted import cell
from planted.catalogue import NAMED, Plan, Source, Split, plans
from planted.logs import write_isaac_logs

from phys2real import identify
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.reports import wilson
from phys2real.core.terminal import Progress
from phys2real.estimation.system_id.diagnosis import Diagnosis, diagnose
from phys2real.estimation.system_id.training_setup import TrainingSetup
from phys2real.evaluation.logged_trials import open_setup, read_attempts
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import with_offset
from phys2real.geometry.poses import pose_error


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
WEIGHT_TOLERANCE = 0.15
Part = Literal["planted", "weights"]
UNMEASURED = 999.0
"""The largest error that is reported. It stands for a flaw that was not measured at all, as JSON has no infinity."""


def rate(outcomes: list[bool]) -> dict[str, Any]:
    """How many of the outcomes are true, with the Wilson interval of their share."""
    return {"count": sum(outcomes), "of": len(outcomes), "interval": wilson(sum(outcomes), len(outcomes))}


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
    """Measure `diagnose` and `identify` on simulated logs. Most of the time goes into making the logs."""

    logs: Path
    """A folder that keeps the planted logs. Those that it holds are not made again."""
    split: Split = "test"
    """The tolerances were set on `tuning`. `test` has other sizes and seeds."""
    parts: tuple[Part, ...] = get_args(Part)
    """What to measure."""

    def run(self, stdout: TextIO) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        measures = {"planted": self._planted, "weights": self._weights}
        print_json(stdout, {part: measures[part]() for part in self.parts})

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


def cli(arguments: list[str], program: str) -> int:
    return execute(lambda: tyro.cli(BenchmarkDiagnose, args=arguments, prog=program))
