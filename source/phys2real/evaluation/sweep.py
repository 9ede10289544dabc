"""Making estimation matter: one factor at a time, for every method, on the same starts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from phys2real.control.cases import Case
from phys2real.core.belief import Belief
from phys2real.evaluation.evaluation import Evaluation
from phys2real.runs.run import Run

type Factor = Literal["prior error", "pose noise", "latency", "control rate"]

AXES: dict[Factor, tuple[str, float]] = {
    "prior error": ("cm", 100),
    "pose noise": ("mm", 1000),
    "latency": ("ms", 1000),
    "control rate": ("Hz", 1),
}
"""The unit that a factor is shown in, and how many of it make the SI one."""
PRIOR_ERRORS = (0.0, 0.04, 0.08)
POSE_NOISES = (0.002, 0.004, 0.008)
YAW_NOISE_PER_METRE = math.radians(0.6) / 0.001
LATENCIES = (0.1, 0.2, 0.3)
RATE_FACTORS = (0.5, 1.0, 2.0)


@dataclass(frozen=True)
class SweepPoint:
    """One value of one factor, in SI units, and the evaluation with it."""

    factor: Factor
    value: float
    evaluation: Evaluation

    def to_json(self) -> dict[str, Any]:
        return {"factor": self.factor, "value": self.value, "results": self.evaluation.to_json()["results"]}


def _with_wrong_prior(case: Case, run: Run, error: float) -> Case:
    """The case with its prior off along y, towards the object's farther end and at most to it, at its usual sigma."""
    assert case.com is not None
    x, y = case.com
    ys = [corner[1] for corner in run.obj.outline]
    room = max(min(ys) - y, max(ys) - y, key=abs)
    return replace(case, prior=Belief((x, y + math.copysign(min(error, abs(room)), room)), case.prior.sigma))


def sweep_points(base: Evaluation) -> Iterator[SweepPoint]:
    """Evaluations that are yet to be measured. The policy is not trained anew for any of them."""
    run = base.run
    settings = run.settings

    def changed(cases: Sequence[Case] = base.cases, **changes: Any) -> Evaluation:
        return Evaluation(run.with_settings(**changes), base.engine, cases, base.seconds, base.seed)

    def fixed(**values: float) -> Evaluation:
        ranges = {name: (value, value) for name, value in values.items()}
        return changed(randomisation=settings.randomisation.model_copy(update=ranges))

    has_fixed_truth = all(case.com for case in base.cases)
    for error in PRIOR_ERRORS if has_fixed_truth else ():
        yield SweepPoint("prior error", error, changed([_with_wrong_prior(case, run, error) for case in base.cases]))
    for noise in POSE_NOISES:
        yield SweepPoint("pose noise", noise, fixed(position_noise=noise, yaw_noise=noise * YAW_NOISE_PER_METRE))
    for latency in sorted({min(latency, settings.period) for latency in LATENCIES}):
        yield SweepPoint("latency", latency, fixed(pose_latency=latency))
    for factor in RATE_FACTORS:
        step = settings.max_step / max(factor, 1.0)  # the rod is no faster than before
        yield SweepPoint(
            "control rate",
            settings.rate * factor,
            changed(rate=settings.rate * factor, max_step=step),
        )
