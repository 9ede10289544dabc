"""Push upright, tall objects in plain MuJoCo with the foot, and with the standard rod on the same trials."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import tyro

from benchmarks.tables_of_results import Rows, markdown, rate
from benchmarks.topple import PushedObject, imported, push_object
from phys2real.core.episode import TOPPLED
from phys2real.core.files import write_json
from phys2real.core.processes import start_warp_quietly
from phys2real.core.terminal import Progress
from phys2real.objects.pusher import Pusher
from phys2real.runs.run import ConfiguredRun
from phys2real.task.settings import Tolerances

MESHES = ("household/mug.stl", "faults/bottle.stl", "faults/cereal.stl")
ARRIVED = Tolerances(success=(0.02, 0.1))
SECONDS = 40.0
TRIALS_OF_SEED = 16
FIRST_SEED = 2700
"""The published trials start from this seed. It played no part in tuning."""


def _push_once(folder: Path, kind: str, seed: int, trials: int, work: Path) -> PushedObject:
    """The trials of one seed. They are kept in `work`, and not run again."""
    kept = work / f"{folder.name}-{kind}-{seed}-{trials}.json"
    if not kept.exists():
        run = ConfiguredRun.open("any").with_object(folder).with_settings(pusher=Pusher(kind=kind), tolerances=ARRIVED)
        write_json(kept, push_object(run, "filter", trials, SECONDS, seed)._asdict())
    content = json.loads(kept.read_text())
    return PushedObject(*(content[field] for field in PushedObject._fields))


def _cells(parts: Sequence[PushedObject]) -> list[str]:
    causes = [cause for part in parts for cause in part.causes]
    return [
        parts[0].verdict,
        rate(causes.count(None), len(causes)),
        str(causes.count(TOPPLED)),
        f"{math.degrees(max(part.greatest_tilt for part in parts)):.0f}°",
        f"{sum(part.mean_time for part in parts) / len(parts):.1f} s",
    ]


def push_tall_objects(
    meshes: tuple[Path, ...],
    /,
    work: Path = Path("foot"),
    first_seed: int = 0,
    seeds: int = 1,
    rod_seeds: int = 1,
    trials: int = TRIALS_OF_SEED,
) -> Rows:
    """Count the trials that end within 2 cm and 0.1 rad of a random goal. A round object may end at any yaw.

    Args:
        meshes: Mesh files, in metres and with z up.
        work: Where the objects and the finished trials are kept.
        first_seed: The seed of the first trials.
        seeds: The number of seeds with the foot.
        rod_seeds: The number of seeds with the rod.
        trials: The number of trials for each seed.
    """
    start_warp_quietly()
    rows = [["Object", "Pusher", "Verdict", "Arrived", "Toppled", "Greatest tilt", "Time"]]
    with Progress() as progress:
        for mesh in meshes:
            folder = imported(mesh, work, is_upright=True)
            for kind, count in (("foot", seeds), ("rod", rod_seeds)):
                parts = []
                for index in range(count):
                    progress.show(f"{mesh.stem} with the {kind}, seed", index, count)
                    # The sampler of trials uses the next seed too.
                    parts.append(_push_once(folder, kind, 2 * (first_seed + index), trials, work))
                rows += [[mesh.stem, kind, *_cells(parts)]] if parts else []
    return rows


def foot_table(data: Path, work: Path) -> Rows:
    """A mug, a bottle and a cereal box: 64 trials each with the foot, and the first 16 of them with the rod."""
    return push_tall_objects(tuple(data / mesh for mesh in MESHES), work / "foot", FIRST_SEED, seeds=4)


def cli(arguments: list[str], program: str) -> int:
    print(markdown(tyro.cli(push_tall_objects, args=arguments, prog=program)))
    return 0
