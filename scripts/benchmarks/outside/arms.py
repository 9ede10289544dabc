"""Scoring the controller on a benchmark whose actions are offsets of an arm's tip.

The adapter is set by measuring how the arm follows random offsets, high above the goal. It fits the linear model

    move[t] = B₀ offset[t] + Σ (Aₖ move[t - k] + Bₖ offset[t - k]) + drift,    for k from 1 to `LAGS`,

and from then on solves it for the offset that makes the wanted move.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TextIO

import numpy as np
import tyro

from benchmarks.side_environment import Ask
from benchmarks.tables_of_results import Rows, markdown, rate
from phys2real import Controller
from phys2real.commands.main import execute
from phys2real.commands.output import print_json
from phys2real.core.errors import InputError
from phys2real.core.terminal import Progress
from phys2real.geometry.arrays import Array

CALIBRATION_SEEDS = range(10**6, 10**6 + 4)
CALIBRATION_HEIGHT = 0.08
"""The arm's response is measured this far above its start [m]."""
LAGS = 2
_RISING_STEPS = 6
_SETTLING_STEPS = 18


class Follower:
    """Turns targets for the tip into the offsets that take it there in one step, for one episode.

    Args:
        response: (4 + 6 `LAGS`, 3): the model's coefficients, for the present offset and then for `_history`.
        longest: The greatest offset along an axis that the benchmark accepts [m].
    """

    def __init__(self, response: Array, longest: float) -> None:
        self._response = response
        self._longest = longest
        self._tips: list[Array] = []
        self._offsets: list[Array] = [np.zeros(3)] * LAGS

    def offset(self, tip: Array, target: Array) -> Array:
        """The next action (3,), given where the tip (3,) is and where it should be after it [m]."""
        self._tips = [*(self._tips or [tip] * LAGS), tip]
        coasting = _history(self._tips, self._offsets) @ self._response[3:]
        offset = np.linalg.solve(self._response[:3].T, target - tip - coasting)
        self._offsets.append(offset / max(np.abs(offset).max() / self._longest, 1.0))
        return self._offsets[-1]


def _history(tips: list[Array], offsets: list[Array]) -> Array:
    """The model's inputs from the past: the tip's latest moves, the offsets that caused them, and a one."""
    return np.concatenate([*np.diff(tips[-LAGS - 1 :], axis=0), *offsets[-LAGS:], [1.0]])


def measure_response(ask: Ask, longest: float) -> Array:
    """Fit the `Follower`'s model to random offsets, which are a share of the `longest` [m]."""
    random = np.random.default_rng(0)
    inputs, outputs = [], []
    for seed in CALIBRATION_SEEDS:
        reply = ask(seed)
        tips = [np.array(reply["tip"])]
        offsets: list[Array] = []
        while not reply["ended"]:
            x, y = (tips[0] if len(offsets) < _RISING_STEPS else reply["goal"])[:2]
            is_settled = len(offsets) >= _SETTLING_STEPS
            shake = random.uniform(-0.3, 0.3, 3) * longest * is_settled
            offset = (0.7 * ((x, y, tips[0][2] + CALIBRATION_HEIGHT) - tips[-1]) + shake).clip(-longest, longest)
            reply = ask(offset.tolist())
            if is_settled:
                inputs.append(np.concatenate([offset, _history(tips, offsets)]))
                outputs.append(reply["tip"] - tips[-1])
            tips.append(np.array(reply["tip"]))
            offsets.append(offset)
    return np.linalg.lstsq(np.array(inputs), np.array(outputs))[0]


class ArmBenchmark(NamedTuple):
    """A benchmark that is being served, and the controller for it."""

    name: str
    ask: Ask
    """Takes a seed or an offset (3,). The reply has the `tip`, the object's `pose`, the `goal`, and the outcome."""
    controller: Controller
    longest_offset: float
    """The greatest offset along an axis in one action [m]."""
    actions_per_step: int
    """The number of the benchmark's actions in one control period."""

    def play(self, response: Array, seed: int) -> dict[str, Any]:
        """One episode. Returns the server's last reply, with the number of the step of the `first_success`."""
        reply = self.ask(seed)
        self.controller.reset(reply["goal"])
        follower = Follower(response, self.longest_offset)
        height, successes = reply["tip"][2], []
        while not reply["ended"]:
            start = np.array(reply["tip"])
            target = np.array([*self.controller.step(reply["pose"], start[:2]), height])
            for waypoint in np.linspace(start, target, self.actions_per_step + 1)[1:]:
                reply = self.ask(follower.offset(np.array(reply["tip"]), waypoint).tolist())
                successes.append(reply["success"])
        return reply | {"first_success": successes.index(True) + 1 if any(successes) else None}

    def score(self, seeds: range) -> dict[str, Any]:
        """Play one episode for each seed. `successes` counts those that are at the goal when they end."""
        logging.getLogger("phys2real.control").setLevel(logging.ERROR)  # that there is no prior, in every episode
        response = measure_response(self.ask, self.longest_offset)
        endings = []
        with Progress() as progress:
            for seed in seeds:
                endings.append(self.play(response, seed))
                progress.show(self.name, len(endings), len(seeds))
        firsts = [each["first_success"] for each in endings if each["first_success"]]
        action_seconds = self.controller.period / self.actions_per_step
        return {
            "benchmark": self.name,
            "episodes": len(seeds),
            "successes": sum(each["success"] for each in endings),
            "successes_once": len(firsts),
            "median_seconds": float(np.median(firsts)) * action_seconds if firsts else None,
            "failed_seeds": [seed for seed, each in zip(seeds, endings, strict=True) if not each["success"]],
        }


def rows_of(*scores: dict[str, Any]) -> Rows:
    """The table of some results of `ArmBenchmark.score`."""
    rows = [["Benchmark", "At the goal at the end", "At some step", "Median time to the goal"]]
    for each in scores:
        seconds = "-" if each["median_seconds"] is None else f"{each['median_seconds']:.2f} s"
        rows.append(
            [each["benchmark"], rate(each["successes"], each["episodes"]), str(each["successes_once"]), seconds]
        )
    return rows


@dataclass(frozen=True)
class ScoringOptions:
    """Count the episodes that are at the goal when they end. The first call installs the benchmark into .tools."""

    seed: int = 0
    """The seed of the first episode. The others count up from it."""
    episodes: int = 500
    run: str = "any"
    """A run that takes any object."""
    method: str = "filter"
    json: bool = False
    """Print one JSON object in place of the table."""

    @property
    def seeds(self) -> range:
        if self.seed < 0 or self.episodes < 1:
            raise InputError("--seed must be at least 0, and --episodes at least 1.")
        return range(self.seed, self.seed + self.episodes)


def scoring_cli(score: Callable[[ScoringOptions], dict[str, Any]]) -> Callable[[list[str], str], int]:
    """The command line of a benchmark, given the function that scores it."""

    def show(options: ScoringOptions, stdout: TextIO) -> None:
        result = score(options)
        if options.json:
            print_json(stdout, result)
        else:
            print(markdown(rows_of(result)), file=stdout)

    def cli(arguments: list[str], program: str) -> int:
        options = tyro.cli(ScoringOptions, args=arguments, prog=program)
        return execute(lambda: SimpleNamespace(run=partial(show, options)))

    return cli
