"""Hold the refusal of objects that would topple against what happens to them in plain MuJoCo."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tyro

from benchmarks.any_object.held_out import MASS
from benchmarks.tables.solid import TOPPLED, Outcome, SolidWorld
from phys2real import Controller
from phys2real.commands.output import print_table
from phys2real.core.files import new_folder
from phys2real.core.reports import wilson
from phys2real.core.terminal import Progress, console
from phys2real.estimation.prior import shape_prior
from phys2real.objects.importing.pipeline import import_mesh
from phys2real.objects.stability import Hazard
from phys2real.runs.compatibility import hazard_in_task
from phys2real.runs.run import Run

LEANING = math.radians(5)


class Tried(NamedTuple):
    name: str
    hazard: Hazard | None
    outcomes: list[Outcome]

    def count_over(self, tilt: float) -> int:
        """How many trials tilted the object farther than this [rad]."""
        return sum(outcome.tilt > tilt for outcome in self.outcomes)

    def row(self) -> list[str]:
        verdict = "accepted" if self.hazard is None else f"refused: {self.hazard.kind}"
        arrivals = sum(outcome.has_arrived for outcome in self.outcomes)
        counts = len(self.outcomes), arrivals, self.count_over(LEANING), self.count_over(TOPPLED)
        most = math.degrees(max(outcome.tilt for outcome in self.outcomes))
        return [self.name, verdict, *map(str, counts), f"{most:.0f}°"]


def imported(mesh: Path, folder: Path) -> Path:
    """The mesh's object folder. An earlier import into `folder` is used again."""
    out = folder / f"{mesh.parent.name}-{mesh.stem}"
    if not out.exists():
        with new_folder(out) as scratch:
            # The tools come lying as they were photographed; `import` finds how each scan rests.
            import_mesh(mesh, scratch, out.name, MASS, units="m", up="z" if mesh.suffix == ".ply" else None)
    return out


def push(folder: Path, method: str, seeds: Sequence[int], seconds: float) -> Tried:
    """Push the object, whatever the verdict on it is."""
    run = Run.open("any").with_object(folder)
    controller = Controller(run, shape_prior(run.obj), method)
    world = SolidWorld(run, folder)
    return Tried(folder.name, hazard_in_task(run), [world.trial(controller, seed, seconds) for seed in seeds])


def _share(count: int, total: int) -> str:
    return "{} of {} ({:.1%} to {:.1%})".format(count, total, *wilson(count, total)) if total else "none of none"


def main(
    meshes: tuple[Path, ...],
    /,
    folder: Path = Path("topple"),
    method: str = "fused",
    trials: int = 16,
    seconds: float = 40.0,
    seed: int = 0,
) -> None:
    """Print the verdict on each object, and how often it leant or toppled when the run `any` pushed it.

    Args:
        meshes: Folders of STL scans, or of PLY models that lie with z up. All are in metres.
        folder: Where the objects are made, and kept for the next time.
        method: The method that pushes.
        trials: For each object, each with its own start, goal, centre of mass and frictions.
        seconds: The time limit of a trial.
        seed: Decides the trials.
    """
    files = [file for each in meshes for file in sorted(each.iterdir()) if file.suffix in (".stl", ".ply")]
    tried = []
    with Progress() as progress:
        for number, file in enumerate(files):
            first = (1000 * seed + number) * trials
            tried.append(push(imported(file, folder), method, range(first, first + trials), seconds))
            progress.show("objects", number + 1, len(files))

    columns = "Object", "Verdict", "Trials", "Arrived", "Over 5°", "Toppled", "Most tilt"
    print_table(console(sys.stdout), columns, [each.row() for each in tried], 2)
    print(*(each.hazard for each in tried if each.hazard), sep="\n")
    accepted = [each for each in tried if each.hazard is None]
    tipping = [each for each in tried if each.hazard and each.hazard.kind == "tips"]
    topples = sum(each.count_over(TOPPLED) for each in accepted)
    leaners = sum(each.count_over(LEANING) > 0 for each in tipping)
    print(
        f"\nTrials that toppled one of the {len(accepted)} accepted objects:", _share(topples, trials * len(accepted))
    )
    print("Objects refused for tipping that leant by 5° or more:", _share(leaners, len(tipping)))
    print(f"Simulated in plain MuJoCo, with the method {method}. The intervals are 95%.")


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
