"""Random crowded tables in the simulated cell. The controller is told neither of the things on them nor of the edge."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from benchmarks.depth.cell import object_options, run_command
from phys2real.geometry.poses import Pose, to_base_frame
from phys2real.objects.model import PushObject, load_object
from phys2real.robot.records import Folder, Trial
from phys2real.robot.sim.props import Prop, PropName

SECONDS = 45
LEAST_GAP = 0.05
"""A thing stands at least this far from the object's start and goal, and from other things [m]."""
BESIDE_THE_WAY: dict[PropName, tuple[float, float]] = {"box": (0.0, 0.15), "bowl": (0.05, 0.25), "bottle": (0.2, 0.4)}
"""How far each kind stands from the straight way [m]. The wrist needs far more room beside the bottle."""


class Scene(NamedTuple):
    """One crowded table. Poses are in the base frame."""

    start: Pose
    goal: Pose
    props: list[Prop]
    edge: tuple[str, float]
    """The planted flaw that cuts the table off, 6 to 12 cm beyond the start or the goal."""

    def flaws(self) -> list[str]:
        """The words for `--plant`."""
        values = dict([self.edge, *zip(("start_x", "start_y", "start_yaw"), self.start, strict=True)])
        for name, x, y, due in self.props:
            values |= {f"{name}_x": x, f"{name}_y": y} | ({} if due is None else {f"{name}_at": due})
        return [f"{name}={value:.3f}" for name, value in values.items()]


def draw_scene(obj: PushObject, random: np.random.Generator) -> Scene:
    """A way of 36 to 56 cm across the workspace, an edge, and two or three things, of which one is put down late.

    No scene is dropped for having no route.
    """
    side = random.choice((-1, 1))
    start, goal = (
        (random.uniform(0.45, 0.58), sign * random.uniform(0.18, 0.28), random.uniform(-math.pi, math.pi))
        for sign in (side, -side)
    )
    beyond = random.uniform(0.06, 0.12)
    edge = ("edge_x", max(start[0], goal[0]) + beyond) if random.random() < 0.3 else ("edge_y", goal[1] - side * beyond)
    way = shapely.LineString([start[:2], goal[:2]])
    taken = [shapely.Polygon(to_base_frame(obj.footprint, pose)) for pose in (start, goal)]
    props: list[Prop] = []
    kinds = list(BESIDE_THE_WAY)
    for index in random.permutation(len(kinds))[: random.integers(2, 4)]:
        nearest, farthest = BESIDE_THE_WAY[kinds[index]]
        for x, y in random.uniform((0.3, -0.6), (0.9, 0.6), (1000, 2)).tolist():
            prop = Prop(kinds[index], x, y, due=None if props else random.uniform(0.5, 6.0))
            place = shapely.Polygon(prop.obstacle.polygon)
            is_on_table = x < edge[1] - 0.03 if edge[0] == "edge_x" else side * (y - edge[1]) > 0.03
            is_clear = shapely.distance(place, taken).min() >= LEAST_GAP
            if is_on_table and is_clear and nearest <= way.distance(shapely.Point(x, y)) <= farthest:
                props.append(prop)
                taken.append(place)
                break
    return Scene(start, goal, props, edge)


def push(object_folder: Path, folder: Path, number: int, seed: int) -> Trial | str:
    """The trial in scene `number`, or the line with which it was refused. Every fourth object has no mesh.

    The results are kept in `folder`, and used again.
    """
    scene = draw_scene(load_object(object_folder), np.random.default_rng([seed, number]))
    out = folder / f"crowded-{seed}-{number}"
    has_mesh = number % 4 != 3
    told = (*object_options(object_folder, out, has_mesh), "--point", *(f"{each:.3f}" for each in scene.start[:2]))
    trial = ("--goal", *(f"{each:.3f}" for each in scene.goal), "--seconds", SECONDS, "--seed", 1000 * seed + number)
    log = out.with_suffix(".log")
    run_command("deploy", "any", *told, *trial, "--out", out, "--plant", *scene.flaws(), log=log)
    trials = Folder(out).trials()
    return trials[0] if trials else log.read_text().splitlines()[-1]
