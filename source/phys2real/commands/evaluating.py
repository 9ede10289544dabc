"""Evaluating runs on the standard trial."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from phys2real.commands.options import require_seed
from phys2real.commands.viewing import film, require_film
from phys2real.control.cases import choose_cases
from phys2real.control.registry import DEFAULT_METHOD, find_method, methods_of, require_method
from phys2real.core.belief import Belief
from phys2real.core.errors import InputError
from phys2real.core.files import new_folder, output_folder
from phys2real.core.processes import start_warp_quietly
from phys2real.core.reports import REPORT_FILE
from phys2real.core.terminal import Progress, note
from phys2real.estimation.prior import read_prior
from phys2real.evaluation.comparison import in_world_of, pair_runs, pool_seeds
from phys2real.evaluation.findings import Findings, to_json_together
from phys2real.evaluation.grid import ENGINE_TITLES, Evaluation
from phys2real.evaluation.reports.folder import suite_to_json, write_report, write_suite_report
from phys2real.evaluation.reports.summary import summary_of
from phys2real.evaluation.robustness import MOST_VALUES, measure_envelope, sweep_points
from phys2real.evaluation.statistics import Result
from phys2real.evaluation.storage import Recorder, keep_replays
from phys2real.evaluation.suite import SUITE_EPISODES, suite_evaluations, suite_rows
from phys2real.evaluation.trials import Batch, Spectator
from phys2real.objects.model import require_usd
from phys2real.runs.compatibility import departures, hazard_in_task, require_pushable_in_task, require_room
from phys2real.runs.info import Engine
from phys2real.runs.run import Run
from phys2real.sim.devices import DeviceRequest, choose_device
from phys2real.viewer.live import live_page
from phys2real.viewer.serving import DEFAULT_PORT, LOOPBACK, Address
from phys2real.viewer.spectating import EVALUATION_INTRODUCTION, EvaluationShow

MAX_RUNS = 50
MAX_OBJECTS = 500
MAX_TRIAL_STEPS = 20_000_000
"""The most trials times control steps for one method, which take about 2 GB."""
MAX_POSTERIOR_TRIALS = 40_000
"""The most trials for a method that keeps a posterior. The filter takes about an hour for so many."""
MAX_TRIALS = 1_000_000
"""The most trials of several runs together, each of which is a row in memory and in the trials' file."""
MAX_SUITE_EPISODES = 10_000
ISAAC_LAB_START = "Starting Isaac Lab. The first time on a machine, it compiles its kernels for about 4 minutes."
_EPISODES = {"planar": 1000, "mujoco": 32, "isaaclab": 128}
_ENVELOPE_EPISODES = {"planar": 64, "mujoco": 8, "isaaclab": 8}


@dataclass(frozen=True)
class Evaluated:
    """What `evaluate` measured, and the folder that holds it."""

    findings: Findings
    folder: Path

    @property
    def results(self) -> list[Result]:
        """The figures of each object, run, case and method, in that order."""
        return [result for evaluation in self.findings.evaluations for result in evaluation.results]

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    def to_json(self) -> dict[str, Any]:
        """The object that `phys2real eval --json` prints."""
        findings = self.findings
        if findings.suite:
            figures = suite_to_json(findings)
        else:
            figures = to_json_together(findings.evaluations) | findings.extras_to_json()
        return {"summary": summary_of(findings).text} | figures | {"report": str(self.report)}


def evaluate(
    runs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    object: str | Path | Sequence[str | Path] = (),
    engine: Engine = "planar",
    methods: str | Sequence[str] | None = None,
    task: str | Path | None = None,
    episodes: int | None = None,
    prior: Belief | str | Path | None = None,
    scenarios: str | Sequence[str] = (),
    seconds: float | None = None,
    sweep_prior: Sequence[float] = (),
    sweep: bool = False,
    envelope: bool = False,
    record: bool = False,
    out: str | Path | None = None,
    device: DeviceRequest = "auto",
    seed: int = 0,
    video: str | Path | None = None,
    view: bool = False,
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    suite: bool = False,
    push_anyway: bool = False,
    on_result: Callable[[Evaluated], object] = lambda evaluated: None,
) -> Evaluated:
    """Run the standard trial for each run and method on the same starts, and write a report into a new folder.

    The arguments are those of `phys2real eval`. Several runs are all tried in the first one's task, paired with the
    first, and pooled where they differ only in their seed. A run that takes any object is tried on each `object`; by
    default on that of another run here, or on those that it was trained on. An object that the pusher would miss,
    hit with the wrist, wedge on or tip over is refused, unless `push_anyway` is set. `on_result` is given the result
    as soon as it is written, which with `view` is before the page has finished playing.
    """
    if engine not in ENGINE_TITLES:
        raise InputError(f"Unknown engine {engine!r}. Choose one of: {', '.join(ENGINE_TITLES)}.")
    require_seed(seed)
    if suite:
        fixed = {"object": _listed(object), "engine": engine != "planar", "task": task, "prior": prior}
        fixed |= {"scenarios": scenarios, "seconds": seconds is not None, "sweep-prior": sweep_prior, "sweep": sweep}
        fixed |= {"envelope": envelope, "record": record, "video": video, "view": view}
        for option in (option for option, value in fixed.items() if value):
            raise InputError(f"The suite's tasks are fixed, and it takes no --{option}. Leave one of the two out.")
        evaluated = _evaluate_suite(
            _listed(runs), methods, SUITE_EPISODES if episodes is None else episodes, out, device, seed
        )
        on_result(evaluated)
        return evaluated
    by_object = _open_runs(runs, _listed(object), task)
    opened = [run for of_object in by_object for run in of_object.values()]
    first = opened[0]
    if len(opened) > 1 and (sweep or envelope):
        raise InputError("--sweep and --envelope take one run and one object. Evaluate each by itself.")
    if len(by_object) > 1 and prior is not None:
        raise InputError("A prior is for one object. Evaluate each by itself, or leave --prior out.")
    for of_object in by_object:  # the runs of one object are all in the first one's task
        check_pushing(next(iter(of_object.values())), push_anyway)
    names = _choose_methods(methods, opened)
    count = _EPISODES[engine] if episodes is None else episodes
    if count < 1 or not names:
        raise InputError("There is nothing to run. Give --episodes of at least 1 and at least one of --methods.")
    seconds = first.settings.trial.seconds if seconds is None else seconds
    longest_period = max(run.settings.period for run in opened)
    if not longest_period <= seconds < math.inf:
        raise InputError(f"--seconds must be at least one control period, {longest_period:g}.")

    prior_source = "given"
    if isinstance(prior, str | Path):
        prior_source = Path(prior).name
        prior = read_prior(Path(prior), first.obj)
    groups = []
    for of_object in by_object:
        obj = next(iter(of_object.values())).obj
        cases = choose_cases(obj, _listed(scenarios), prior, prior_source, sweep_prior)
        groups.append([Evaluation(run, engine, cases, seconds, seed, label) for label, run in of_object.items()])
    evaluations = [evaluation for group in groups for evaluation in group]
    most_cases = max(len(evaluation.cases) for evaluation in evaluations)
    envelope_episodes = episodes or _ENVELOPE_EPISODES[engine]
    _require_within_limits(evaluations, names, most_cases * count, MOST_VALUES * envelope_episodes if envelope else 0)
    chosen_device = choose_device(device)
    if engine == "isaaclab":
        for run in opened:
            require_usd(run.object_folder)

    if video is not None:
        require_film(Path(video), out)

    address = Address(host, port)
    if view:
        address.require_usable()

    start_warp_quietly()
    page = live_page(address, "eval", EVALUATION_INTRODUCTION, plays_every_clip=True) if view else nullcontext()
    with output_folder(out, "evals", first.name) as folder, page as feed:
        with new_folder(folder) as scratch:
            recorder = Recorder(scratch)
            for departure in dict.fromkeys(departure for run in opened for departure in departures(run)):
                note(f"Warning: {departure}")
            if engine == "isaaclab":
                note(ISAAC_LAB_START)
            for evaluation in evaluations:
                label = f"{evaluation.label} {evaluation.run.obj.name}".strip() if len(groups) > 1 else evaluation.label
                on_batch = partial(recorder.record, evaluation, label) if record else None
                trial_show = None if feed is None else EvaluationShow(feed, evaluation)
                spectator = None if trial_show is None else trial_show.show
                measure(evaluation, names, count, chosen_device, label or "trials", on_batch, spectator)
                if trial_show is not None:
                    trial_show.conclude()
            pairings = [pairing for group in groups for pairing in pair_runs(group)]
            findings = Findings(evaluations, pairings=pairings, pooled=pool_seeds(evaluations))
            if sweep:
                findings = replace(findings, sweep=list(sweep_points(evaluations[0])))
                for point in findings.sweep:
                    measure(point.evaluation, names, count, chosen_device, f"{point.factor} {point.value:g}")
            if envelope:
                method = DEFAULT_METHOD if DEFAULT_METHOD in names else names[0]
                with Progress() as progress:
                    show = partial(progress.show, "envelope")
                    found = measure_envelope(evaluations[0], method, envelope_episodes, chosen_device, show)
                findings = replace(findings, envelope=found)
            write_report(scratch, findings)
            keep_replays(scratch, evaluations, recorder)
        if video is not None:
            film(folder, Path(video))
        evaluated = Evaluated(findings, folder)
        on_result(evaluated)
    return evaluated


def _evaluate_suite(
    runs: Sequence[str],
    methods: str | Sequence[str] | None,
    episodes: int,
    out: str | Path | None,
    device: DeviceRequest,
    seed: int,
) -> Evaluated:
    if len(runs) != 1:
        raise InputError("--suite takes one run. Score each by itself: the same --seed gives them the same trials.")
    if not 1 <= episodes <= MAX_SUITE_EPISODES:
        raise InputError(f"--episodes must be from 1 to {MAX_SUITE_EPISODES:,} for the suite, not {episodes:,}.")
    run = Run.open(runs[0])
    baselines = [name for name in ("mpc", "diffusion") if find_method(name).suits(run)]
    names = [*methods_of(run), *baselines] if methods is None else _choose_methods(methods, [run])
    chosen_device = choose_device(device)
    start_warp_quietly()
    with (
        output_folder(out, "evals", f"{run.name}-suite") as folder,
        new_folder(folder) as scratch,
        TemporaryDirectory() as objects,
    ):
        evaluations = []
        for evaluation, count in suite_evaluations(run, episodes, seed, Path(objects)):
            if suited := [name for name in names if find_method(name).suits(evaluation.run)]:
                measure(
                    evaluation, suited, count, chosen_device, f"{evaluation.cases[0].name}: {evaluation.run.obj.name}"
                )
                evaluations.append(evaluation)
        if not evaluations:
            raise InputError(
                f"{run.name} can push none of the suite's objects by those methods. Give a run like `any`."
            )
        findings = Findings(evaluations, suite=suite_rows(evaluations, names))
        write_suite_report(scratch, findings)
        keep_replays(scratch, evaluations, Recorder(scratch))
    return Evaluated(findings, folder)


def check_pushing(run: Run, push_anyway: bool) -> None:
    """Refuse an object that cannot be pushed in the run's task; or with `push_anyway`, warn of it."""
    if not push_anyway:
        require_pushable_in_task(run)
    elif hazard := hazard_in_task(run):
        note(f"Warning: {hazard.cause} The planar engine cannot show that.")


def measure(
    evaluation: Evaluation,
    methods: Sequence[str],
    episodes: int,
    device: str,
    label: str = "trials",
    on_batch: Callable[[Batch], None] | None = None,
    spectator: Spectator | None = None,
) -> None:
    """Run an evaluation's trials under a progress bar."""
    name = f"{label} ({evaluation.engine}), control step"
    total = sum(map(evaluation.total_steps, methods))
    steps_done = itertools.count(1)
    with Progress() as progress:

        def on_step(method: str) -> None:
            progress.show(name, next(steps_done), total, method)

        progress.show(name, 0, total)
        evaluation.measure(methods, episodes, device, on_step, on_batch or (lambda batch: None), spectator)


def _listed(values: Any) -> list[str]:
    """One name or path, or several, without repeats."""
    several = [values] if isinstance(values, str | os.PathLike) else values
    return list(dict.fromkeys(os.fspath(value) for value in several))


def _open_runs(names: Any, objects: Sequence[str], task: str | Path | None) -> list[dict[str, Run]]:
    """For each object, the runs in the first one's world, by their labels. A run that is alone needs none."""
    listed = _listed(names)
    if not 1 <= len(listed) <= MAX_RUNS:
        raise InputError(f"Give 1 to {MAX_RUNS} runs, not {len(listed)}.")
    if len(objects) > MAX_OBJECTS:
        raise InputError(f"Give at most {MAX_OBJECTS} objects, not {len(objects)}.")
    runs = {name: Run.open(name).with_task(task) for name in listed}
    for run in runs.values():
        run.read_curves()  # the report needs them; find any damage before the trials
    specialists = [run for run in runs.values() if not run.info.takes_any_object]
    for name, run in runs.items():
        if run.pushed is not None and run.obj.outline != specialists[0].obj.outline:
            raise InputError(
                f"{name} is for another object than {specialists[0].name}, so they cannot share trials. "
                "Evaluate them apart."
            )
    own_folders = (specialists[0] if specialists else runs[listed[0]]).trained_folders
    given: Sequence[str | Path | None] = objects or own_folders or [None]
    return [_on_one_table(runs, each) for each in given]


def _on_one_table(runs: dict[str, Run], obj: str | Path | None) -> dict[str, Run]:
    placed = {name: run.with_object(obj) for name, run in runs.items()}
    first = next(iter(placed.values()))
    if first.settings.frame == "contact":
        require_room(first)
    return {"": first} if len(runs) == 1 else {name: in_world_of(run, first) for name, run in placed.items()}


def _choose_methods(given: str | Sequence[str] | None, runs: Sequence[Run]) -> list[str]:
    if given is None:
        return [name for name in methods_of(runs[0]) if all(name in methods_of(run) for run in runs)]
    for name, run in itertools.product(_listed(given), runs):
        require_method(name, run)
    return _listed(given)


def _require_within_limits(
    evaluations: Sequence[Evaluation], methods: Sequence[str], trials: int, for_envelope: int
) -> None:
    at_once = max(trials, for_envelope)
    if at_once * max(each.total_steps(name) for each in evaluations for name in methods) > MAX_TRIAL_STEPS:
        raise InputError(f"That is more than {MAX_TRIAL_STEPS:,} steps a method. Lower --episodes or --seconds.")
    for name in methods:
        if find_method(name).accumulates and at_once > MAX_POSTERIOR_TRIALS:
            raise InputError(f"The {name} runs at most {MAX_POSTERIOR_TRIALS:,} trials at once. Lower --episodes.")
    if len(evaluations) > 1 and len(evaluations) * len(methods) * trials > MAX_TRIALS:
        raise InputError(f"That is more than {MAX_TRIALS:,} trials in all. Lower --episodes, or give fewer to try.")
