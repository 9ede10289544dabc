"""The final evaluation: the few trials with which `phys2real train` ends, and which it writes into the run.

A run that was fine-tuned in a digital twin is also compared with its parent run. Both use the default method with no
prior, on the planar engine, in up to three worlds: the twin, the twin from the starts at which the real trials failed,
and the default simulation, which shows what fine-tuning has cost.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from phys2real.control.registry import BUILT_IN_METHODS, DEFAULT_METHOD, default_method, methods_of
from phys2real.control.scenarios import RANDOM_SCENARIO, choose_scenarios
from phys2real.core.errors import InputError
from phys2real.core.terminal import note
from phys2real.evaluation.findings import Findings
from phys2real.evaluation.grid import Experiment, in_world_of, run_grid
from phys2real.evaluation.options import ISAAC_LAB_START
from phys2real.evaluation.reports.folder import write_report
from phys2real.evaluation.trials import standard_trials, trial_sampler
from phys2real.objects.model import built_in_objects
from phys2real.runs.info import Engine
from phys2real.runs.run import ConfiguredRun, Run
from phys2real.task.settings import Randomisation
from phys2real.task.state import Conditions
from phys2real.task.twin import Focus

_START_YAWS = 8
"""The standard trials start at this many yaws in turn."""


def runs_to_evaluate(run: Run, object_folders: Sequence[Path]) -> list[ConfiguredRun]:
    """The run with each object of its final evaluation. A task in which that cannot run is refused.

    A run of generated shapes has no `object_folders`, and is tried on those built-in objects that the task suits.
    """
    placed = []
    refusals = []
    for folder in object_folders or built_in_objects().values():
        each = run.configured().with_object(folder)
        try:
            Experiment({each.name: each}, BUILT_IN_METHODS, _START_YAWS, seed=run.info.seed).require_routes()
        except InputError as error:
            refusals.append(f"The final evaluation cannot run with {each.obj.name}. {error}")
        else:
            placed.append(each)
    if refusals and (object_folders or not placed):
        raise InputError(refusals[0])
    return placed


def run_final_evaluation(run: Run, episodes: int | None, verify_episodes: int, device: str) -> Findings:
    """Evaluate a trained run, compare it with the parent that it keeps, and write the report into its folder.

    Args:
        run: The run.
        episodes: Trials on the planar engine for each scenario and method, or None for the default.
        verify_episodes: Trials on the Franka in Isaac Lab for each scenario. With 0, Isaac Lab is not started.
        device: The torch device on which the trials run.
    """
    episodes = episodes or run.settings.preset.final_episodes
    placed = runs_to_evaluate(run, run.trained_folders)

    def grid(engine: Engine, methods: Sequence[str], count: int) -> list[Experiment]:
        return [Experiment({each.name: each}, methods, count, engine=engine, seed=run.info.seed) for each in placed]

    planar = grid("planar", methods_of(run.configured()), episodes)
    if (parent := run.open_parent()) is not None:
        planar += comparison_grid(parent, run.configured(), episodes)
    findings = Findings(run_grid(planar, device))
    write_report(run.folder, findings)  # now, so that it is there even if Isaac Lab fails
    # Students are at their best, and their sigma is calibrated, only on the engine that they trained on.
    with_students = ["rma", "fused"] if run.final_phase("students").engine == "isaaclab" else []
    if not verify_episodes:
        if with_students:
            note(
                "The students trained in Isaac Lab, but were tried on the planar engine. Add `eval --engine isaaclab`."
            )
        return findings

    note(ISAAC_LAB_START)
    franka = grid("isaaclab", [default_method(run.configured()), *with_students], verify_episodes)
    findings = Findings([*findings.measured, *run_grid(franka, device)])
    write_report(run.folder, findings)
    return findings


def comparison_grid(old: ConfiguredRun, new: ConfiguredRun, episodes: int) -> list[Experiment]:
    """An experiment for each world, whose one scenario has the world's name.

    Args:
        old: The parent run, with the object of `new`.
        new: The fine-tuned run.
        episodes: Trials for each world and run.
    """
    seed = new.info.seed
    focus = new.settings.twin.focus
    (scenario,) = choose_scenarios(new.obj, [RANDOM_SCENARIO])

    def experiment(world: str, run: ConfiguredRun, conditions: Conditions) -> Experiment:
        return Experiment(
            runs={"old run": in_world_of(old, run), "new run": run},
            methods=[DEFAULT_METHOD],
            episodes=episodes,
            scenarios=[replace(scenario, name=world)],
            seed=seed,
            conditions=conditions,
            study="comparison",
            name=world,
        )

    sampler = trial_sampler(new, seed + 1)
    in_twin = standard_trials(new, [scenario], episodes, seed)
    if focus.com:
        in_twin.com = sampler.inside(focus.com, episodes)
    grid = [experiment("twin", new, in_twin)]

    if focus.situations:
        # A twin does not record obstacles, and a start near a logged one may have no route among the task's own.
        trial = new.protocol.trial.model_copy(update={"layout": None})
        free = new.with_surroundings(obstacles=(), table=()).with_protocol(trial=trial)
        near_failures = replace(in_twin, **sampler.near(focus.situations, episodes))
        grid.append(experiment("twin, logged failures", free, near_failures))

    default = new.with_settings(randomisation=Randomisation()).with_focus(Focus())
    grid.append(experiment("default", default, standard_trials(default, [scenario], episodes, seed)))
    return grid
