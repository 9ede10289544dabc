"""A whole evaluation: its settings, its figures, and the little of its traces that a report draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from phys2real.evaluation.statistics import CONTACTS, Result, arrival_times, final_errors, paired_ratio, summarise
from phys2real.evaluation.trials import Trace, run_trials
from phys2real.geometry.arrays import Array
from phys2real.methods.batch import Method
from phys2real.methods.cases import Case
from phys2real.runs.run import Engine, Run

ENGINE_TITLES = {"planar": "the planar engine", "isaaclab": "the Franka in Isaac Lab"}
COLUMNS = ("Case", "Method", "Success", "95% interval", "Tight", "Pose error", "Time", "CoM error", "Cover x, y")
BASELINES = ("dr", "privileged")
COMPARISON_COLUMNS = (
    "Case",
    "Method",
    "Time against dr",
    "Against privileged",
    "Final error x, y",
    "Cover x, y",
    "Prior rejected",
)
LEGEND = (
    "Success: within 3 cm and 20° at the end, with its Wilson interval. Tight: 1 cm and 5°. Pose error: mean at the "
    "end. Time: mean until first within 3 cm and 20°, ± its 95% interval. CoM error (RMS) and cover (of the 90% "
    f"interval): at the {CONTACTS}th control step with contact; the final ones are at the end. Against: the change in "
    "time on the same trials, ± its 95% interval."
)


@dataclass
class Evaluation:
    run: Run
    engine: Engine
    cases: Sequence[Case]
    seconds: float
    seed: int
    longest_step: float | None = None
    """As `BatchController` takes it."""
    results: list[Result] = field(default_factory=list)
    errors: dict[tuple[str, str], tuple[Array, Array]] = field(default_factory=dict)
    """For each case and method, every trial's final distance [m] and angle [rad]."""
    examples: dict[tuple[str, str], Trace] = field(default_factory=dict)
    """For each case and method, one trial. It is fixed in advance, not picked for looking good."""

    @property
    def steps(self) -> int:
        return max(1, math.floor(self.seconds * self.run.settings.rate + 1e-9))

    @property
    def title(self) -> str:
        return f"{self.run.obj.name}, simulated on {ENGINE_TITLES[self.engine]}"

    def measure(self, methods: Sequence[Method], episodes: int, device: str, on_step: Callable[[Method], None]) -> None:
        example = min(3, episodes - 1)  # starts at 135°, so it has to turn as well as travel
        times: dict[tuple[str, str], Array] = {}
        for case, method, trace in run_trials(
            self.run,
            self.cases,
            methods,
            engine=self.engine,
            episodes=episodes,
            steps=self.steps,
            seed=self.seed,
            device=device,
            on_step=on_step,
            longest_step=self.longest_step,
        ):
            self.results.append(summarise(case.name, method, trace, self.run.settings.period))
            distance, angle = final_errors(trace)
            self.errors[case.name, method] = distance.numpy(), angle.numpy()
            self.examples[case.name, method] = trace.rows([example])
            times[case.name, method] = arrival_times(trace, self.run.settings.period).numpy()
        for index, result in enumerate(self.results if episodes > 1 else ()):
            own = times[result.scenario, result.method]
            others = {
                name: times[result.scenario, name] for name in BASELINES if name in methods and name != result.method
            }
            ratios = {name: paired_ratio(own, other) for name, other in others.items() if other.any()}
            self.results[index] = result.model_copy(update={"time_against": ratios})
        order = [case.name for case in self.cases]
        self.results.sort(key=lambda result: order.index(result.scenario))

    def table(self) -> list[tuple[str, ...]]:
        """A row of `COLUMNS` for each result, in centimetres and degrees."""
        return [
            (
                result.scenario,
                result.method,
                f"{result.successes}/{result.episodes}",
                "{:.1f}-{:.1f}%".format(*(100 * bound for bound in result.success_interval)),
                f"{result.tight_rate:.0%}",
                f"{100 * result.position_error:.1f} cm {np.degrees(result.yaw_error):.1f}°",
                f"{result.time:.1f}"
                + (f" ± {result.time_interval[1] - result.time:.1f} s" if result.time_interval else " s"),
                "-" if result.com_error is None else f"{100 * result.com_error:.1f} cm",
                "-" if result.com_coverage is None else "{:.0%}, {:.0%}".format(*result.com_coverage),
            )
            for result in self.results
        ]

    def comparison(self) -> list[tuple[str, ...]]:
        """A row of `COMPARISON_COLUMNS` for each result."""

        def against(ratio: tuple[float, float, float] | None) -> str:
            return "-" if ratio is None else f"{100 * (ratio[0] - 1):+z.1f} ± {100 * (ratio[2] - ratio[0]):.1f}%"

        return [
            (
                result.scenario,
                result.method,
                *(against(result.time_against.get(name)) for name in BASELINES),
                "{:.1f}, {:.1f} mm".format(*np.multiply(1000, error)) if (error := result.final_com_error) else "-",
                "{:.0%}, {:.0%}".format(*result.final_com_coverage) if result.final_com_coverage else "-",
                "-" if result.contradictions is None else f"{result.contradictions}/{result.episodes}",
            )
            for result in self.results
        ]

    def prior_notes(self) -> list[str]:
        return [f"Case {case.name}. Prior: {case.prior}. Source: {case.prior_source}." for case in self.cases]

    def to_json(self) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "simulated": True,
            "seconds": self.seconds,
            "seed": self.seed,
            "priors": {
                case.name: {"mean": case.prior.mean, "sigma": case.prior.sigma, "source": case.prior_source}
                for case in self.cases
            },
            "results": [result.model_dump() for result in self.results],
        }
