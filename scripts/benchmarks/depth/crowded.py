"""Trials on random crowded tables in the simulated cell. Only the depth camera finds the obstacles and the edge."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
import tyro

from benchmarks.depth.cell import OBJECTS, object_folders, object_options, results_folder, run_command
from benchmarks.tables_of_results import markdown, rate
from phys2real.core.processes import map_on_cores
from phys2real.core.terminal import note
from phys2real.geometry.poses import Pose, to_base_frame
from phys2real.hardware.records import DeploymentFolder, TrialRecord
from phys2real.hardware.simulated_cell.faults import PROP_CORNERS, Flaws, Prop, PropName
from phys2real.hardware.simulated_cell.setups import ROBOT_FROM_CAMERA
from phys2real.objects.model import PushObject, load_object
from phys2real.objects.pusher import Pusher
from phys2real.task.surroundings import Obstacle

SECONDS = 45
LEAST_GAP = 0.05
"""A thing, its shadow and the room that the wrist needs beside it keep this far from the start and the goal [m]."""
BESIDE_THE_WAY: dict[PropName, float] = {"box": 0.12, "bowl": 0.22, "bottle": 0.42}
"""Each kind stands within this distance of the straight way [m]. The wrist needs far more room beside the bottle."""
PAIRS = list(itertools.permutations(BESIDE_THE_WAY, 2))
"""The things of each scene in turn."""


class CrowdedScene(NamedTuple):
    """One crowded table. Poses are in the base frame."""

    start: Pose
    goal: Pose
    props: list[Prop]
    edge: tuple[str, float]
    """The planted flaw that cuts the table off, 1.5 to 6 cm beyond the object at its start or its goal."""

    def flaws(self) -> list[str]:
        """The words for `--plant`."""
        values = dict([self.edge, *zip(("start_x", "start_y", "start_yaw"), self.start, strict=True)])
        for name, x, y, due in self.props:
            values |= {f"{name}_x": x, f"{name}_y": y} | ({} if due is None else {f"{name}_at": due})
        return [f"{name}={value:.3f}" for name, value in values.items()]


def _claimed_area(prop: Prop) -> shapely.Polygon:
    """The prop and its shadow, from its true shape; for a tall one, with the room that the arm needs beside those."""
    corners = PROP_CORNERS[prop.name] + (prop.x, prop.y, 0.0)
    camera = ROBOT_FROM_CAMERA[:3, 3]

    def hidden_at(height: float) -> shapely.Polygon:
        above = corners[corners[:, 2] >= height]
        ends = camera + (above - camera) * (camera[2] - height) / (camera[2] - above[:, 2:])
        return shapely.multipoints(np.vstack([above, ends])[:, :2]).convex_hull

    pusher = Pusher()
    if prop.obstacle.top < pusher.length:
        return hidden_at(0.0)
    tall = Obstacle(polygon=hidden_at(pusher.length).simplify(0.002).exterior.coords[:-1], height=prop.obstacle.top)
    return hidden_at(0.0).union(shapely.Polygon(tall.keep_out(pusher)))


def draw_scene(
    obj: PushObject, kinds: Sequence[PropName], has_late_thing: bool, random: np.random.Generator
) -> CrowdedScene:
    """Draw a push of 40 to 65 cm, a table edge, and obstacles beside the way. There need not be a route.

    Args:
        obj: The object to push.
        kinds: The obstacles.
        has_late_thing: Whether the first is put down after the arm has started, nearer the goal than the start.
        random: The source of randomness.
    """
    while True:
        start, goal = map(tuple, random.uniform((0.42, -0.36, -math.pi), (0.6, 0.36, math.pi), (2, 3)).tolist())
        way = shapely.LineString([start[:2], goal[:2]])
        if not 0.4 <= way.length <= 0.65 or max(math.hypot(*start[:2]), math.hypot(*goal[:2])) > 0.65:
            continue
        ends = shapely.union_all([shapely.Polygon(to_base_frame(obj.footprint, pose)) for pose in (start, goal)])
        _, bottom, right, top = ends.buffer(random.uniform(0.015, 0.06)).bounds
        edge = ("edge_x", right) if random.random() < 0.3 else ("edge_y", top if goal[1] > 0 else bottom)
        table = shapely.Polygon(Flaws.model_validate(dict([edge])).table_top(()))
        props: list[Prop] = []
        for kind in kinds:
            for x, y in random.uniform((0.25, -0.7), (0.9, 0.7), (100, 2)).tolist():
                is_late = has_late_thing and not props
                if is_late and math.dist((x, y), start[:2]) < math.dist((x, y), goal[:2]):
                    continue
                prop = Prop(kind, x, y, due=random.uniform(1.0, 6.0) if is_late else None)
                place = shapely.Polygon(prop.obstacle.polygon)
                if way.distance(place.centroid) > BESIDE_THE_WAY[kind] or not table.contains(place):
                    continue
                is_apart = all(place.distance(shapely.Polygon(each.obstacle.polygon)) > 0.01 for each in props)
                if is_apart and _claimed_area(prop).distance(ends) >= LEAST_GAP:
                    props.append(prop)
                    break
        if len(props) == len(kinds):
            return CrowdedScene(start, goal, props, edge)


def push(object_folder: Path, folder: Path, number: int, seed: int) -> TrialRecord | str:
    """The trial in one scene, or the message with which it was refused.

    Args:
        object_folder: The object.
        folder: Where the trials are kept. A trial that is there already is not run again.
        number: The scene's number. In every fifth scene, the tracker is not given the mesh.
        seed: Seeds the scenes and the camera's noise.
    """
    kinds = PAIRS[number % len(PAIRS)]
    scene = draw_scene(
        load_object(object_folder), kinds, number // len(PAIRS) % 2 == 0, np.random.default_rng([seed, number])
    )
    out = folder / f"crowded-{seed}-{number}"
    has_mesh = number % 5 != 4
    told = (*object_options(object_folder, out, has_mesh), "--point", *(f"{each:.3f}" for each in scene.start[:2]))
    trial = ("--goal", *(f"{each:.3f}" for each in scene.goal), "--seconds", SECONDS, "--seed", 1000 * seed + number)
    log = out.with_suffix(".log")
    run_command("deploy", "any", *told, *trial, "--out", out, "--plant", *scene.flaws(), log=log)
    trials = DeploymentFolder(out).trials()
    return trials[0] if trials else log.read_text().splitlines()[-1]


def main(
    data: Path, /, folder: Path = Path("held-out"), objects: tuple[str, ...] = OBJECTS, scenes: int = 40, seed: int = 9
) -> None:
    """Print how the trials on crowded tables end. The defaults give the published figures.

    Args:
        data: A folder that holds household/, with STL meshes.
        folder: Where objects and trials are made, and kept for the next time.
        objects: Names of household meshes, or paths of object folders. The scenes take them in turn.
        scenes: How many scenes.
        seed: Seeds the scenes and the camera's noise.
    """
    folders = object_folders(data, folder, objects)

    def outcome_of(number: int) -> TrialRecord | str:
        outcome = push(folders[number % len(folders)], results_folder(folder), number, seed)
        note(f"Scene {number}: " + (outcome if isinstance(outcome, str) else f"{outcome.stop}. {outcome.detail}"))
        return outcome

    trials = [each for each in map_on_cores(outcome_of, range(scenes)) if isinstance(each, TrialRecord)]
    counts = {
        "Touched something": sum(bool(trial.touched) for trial in trials),
        "The object fell": sum(bool(trial.fell) for trial in trials),
        "Arrived": sum(trial.success for trial in trials),
        "Arrived after waiting for something new": sum(trial.success and trial.waited > 0 for trial in trials),
        "Refused before moving": scenes - len(trials),
        **Counter(f"Stopped: {trial.stop}" for trial in trials if not trial.success),
    }
    print(markdown([["Outcome", "Crowded scenes"], *([name, rate(count, scenes)] for name, count in counts.items())]))


def cli(arguments: list[str], program: str) -> int:
    tyro.cli(main, args=arguments, prog=program)
    return 0
