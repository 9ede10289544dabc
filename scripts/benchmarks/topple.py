"""Compare the refusal of objects that would topple with what happens to them in the engine `mujoco`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from benchmarks.any_object.held_out import MASS
from benchmarks.tables_of_results import Rows, markdown, rate
from phys2real.control.scenarios import choose_scenarios
from phys2real.core.episode import TOPPLED
from phys2real.core.files import new_folder
from phys2real.core.processes import start_warp_quietly
from phys2real.core.terminal import Progress
from phys2real.evaluation.outcomes import judge
from phys2real.evaluation.trials import run_trials, standard_trials
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.pusher import Pusher
from phys2real.runs.compatibility import hazard_in_task
from phys2real.runs.run import ConfiguredRun
from phys2real.sim.mujoco_world import MujocoWorld
from phys2real.sim.world import World, WorldSetup
from phys2real.task.protocol import StandardTrial

LEANING = math.radians(5)
"""An object that tilts farther than this in any trial counts as having leant [rad]."""


class PushedObject(NamedTuple):
    """The verdict of the stability check on one object, and what its trials showed."""

    name: str
    verdict: str
    causes: list[str | None]
    """Why each trial failed, or None for a success."""
    greatest_tilt: float
    """The farthest that the object tilted in any trial [rad]."""
    mean_time: float
    """The mean time until the object was first at its goal [s]."""


def imported(mesh: Path, folder: Path, is_upright: bool = False) -> Path:
    """The object folder of a mesh in metres. An earlier import into `folder` is used again.

    Args:
        mesh: The mesh's file.
        folder: Where the object's folder is made.
        is_upright: Whether to keep the mesh's z axis up. Otherwise `import` finds how it rests.
    """
    out = folder / f"{mesh.parent.name}-{mesh.stem}"
    if not out.exists():
        with new_folder(out) as scratch:
            import_mesh(mesh, scratch, out.name, MASS, units="m", up="z" if is_upright else None)
    return out


def push_object(run: ConfiguredRun, method: str, trials: int, seconds: float, seed: int) -> PushedObject:
    """Push a run's object in MuJoCo from random starts to random goals, whatever the verdict on it is.

    Args:
        run: The run, with its object and its pusher.
        method: The method that pushes.
        trials: The number of trials.
        seconds: The time limit of a trial [s].
        seed: Decides the trials.
    """
    run = run.with_protocol(trial=StandardTrial(random=True))
    tilts: list[float] = []

    @contextmanager
    def open_and_keep_tilts(setup: WorldSetup) -> Iterator[World]:
        world = MujocoWorld(setup)
        yield world
        tilts.extend(world.greatest_tilt)

    scenarios = choose_scenarios(run.obj)
    conditions = standard_trials(run, scenarios, trials, seed)
    steps = round(seconds * run.settings.rate)
    (batch,) = run_trials(
        run, scenarios, [method], conditions, engine=open_and_keep_tilts, steps=steps, seed=seed, device="cpu"
    )
    hazard = hazard_in_task(run)
    verdict = "accepted" if hazard is None else f"refused: {hazard.kind}"
    outcomes = [judge(each, run, seconds) for each in batch.episodes]
    mean_time = float(np.mean([each.time for each in outcomes]))
    return PushedObject(run.obj.name, verdict, [each.cause for each in outcomes], float(np.max(tilts)), mean_time)


def push_all(
    meshes: tuple[Path, ...],
    /,
    folder: Path = Path("topple"),
    pusher: str = "rod",
    method: str = "fused",
    trials: int = 16,
    seconds: float = 40.0,
    seed: int = 0,
) -> list[PushedObject]:
    """Give the verdict on each object, and how often it leant or toppled when the run `any` pushed it in MuJoCo.

    Args:
        meshes: Folders of STL scans, or of PLY models that lie with z up. All are in metres.
        folder: Where the objects are made, and kept for the next time.
        pusher: The kind of pusher.
        method: The method that pushes.
        trials: The number of trials of each object. Each has its own start, goal, centre of mass and frictions.
        seconds: The time limit of a trial [s].
        seed: Decides the trials.
    """
    start_warp_quietly()
    files = [file for each in meshes for file in sorted(each.iterdir()) if file.suffix in (".stl", ".ply")]
    run = ConfiguredRun.open("any").with_settings(pusher=Pusher(kind=pusher))
    pushed = []
    with Progress() as progress:
        for number, file in enumerate(files):
            # The tools come lying as they were photographed.
            placed = run.with_object(imported(file, folder, is_upright=file.suffix == ".ply"))
            pushed.append(push_object(placed, method, trials, seconds, 1000 * seed + 2 * number))
            progress.show("toppling, object", number + 1, len(files), file.stem)
    return pushed


def _by_object(pushed: Sequence[PushedObject]) -> Rows:
    rows = [["Object", "Verdict", "Trials", "Success", "Toppled", "Greatest tilt"]]
    for each in pushed:
        counts = len(each.causes), each.causes.count(None), each.causes.count(TOPPLED)
        rows.append([each.name, each.verdict, *map(str, counts), f"{np.degrees(each.greatest_tilt):.0f}°"])
    return rows


def _by_verdict(pushed: Sequence[PushedObject]) -> Rows:
    groups = defaultdict(list)
    for each in pushed:
        groups[each.verdict].append(each)
    rows = [["Verdict", "Objects", "Trials that toppled the object", "Objects that leant by over 5°", "Success"]]
    for verdict, group in sorted(groups.items()):
        causes = [cause for each in group for cause in each.causes]
        leant = sum(each.greatest_tilt > LEANING for each in group)
        toppled, succeeded = (rate(causes.count(cause), len(causes)) for cause in (TOPPLED, None))
        rows.append([verdict, str(len(group)), toppled, str(leant), succeeded])
    return rows


def toppling_table(data: Path, work: Path) -> Rows:
    """Push each household object and tool in `data` 16 times, and count by verdict. The objects are kept in `work`."""
    return _by_verdict(push_all((data / "household", data / "tools"), work / "topple", seed=3))


def cli(arguments: list[str], program: str) -> int:
    pushed = tyro.cli(push_all, args=arguments, prog=program)
    print(markdown(_by_object(pushed)), markdown(_by_verdict(pushed)), sep="\n\n")
    return 0
