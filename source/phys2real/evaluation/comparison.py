"""The grid that compares a run that was fine-tuned in a digital twin with its parent run.

Both runs use the default method with no prior, on the planar engine, in up to three worlds: the twin, the twin from
the starts at which the real trials failed, and the default simulation, which shows what fine-tuning has cost.
"""

from dataclasses import replace

from phys2real.control.cases import RANDOM_CASE, choose_cases
from phys2real.control.registry import DEFAULT_METHOD
from phys2real.evaluation.grid import Experiment, in_world_of
from phys2real.evaluation.trials import standard_trials, trial_sampler
from phys2real.runs.run import ConfiguredRun
from phys2real.task.settings import Randomisation
from phys2real.task.state import Conditions
from phys2real.task.twin import Focus


def comparison_grid(old: ConfiguredRun, new: ConfiguredRun, episodes: int) -> list[Experiment]:
    """An experiment for each world, whose one case has the world's name.

    Args:
        old: The parent run, with the object of `new`.
        new: The fine-tuned run.
        episodes: Trials for each world and run.
    """
    seed = new.info.seed
    focus = new.settings.twin.focus
    (case,) = choose_cases(new.obj, [RANDOM_CASE])

    def experiment(world: str, run: ConfiguredRun, conditions: Conditions) -> Experiment:
        return Experiment(
            runs={"old run": in_world_of(old, run), "new run": run},
            methods=[DEFAULT_METHOD],
            episodes=episodes,
            cases=[replace(case, name=world)],
            seed=seed,
            conditions=conditions,
            study="comparison",
            name=world,
        )

    sampler = trial_sampler(new, seed + 1)
    in_twin = standard_trials(new, [case], episodes, seed)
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
    grid.append(experiment("default", default, standard_trials(default, [case], episodes, seed)))
    return grid
