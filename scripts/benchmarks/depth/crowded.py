"""Random crowded tables in the simulated cell. The controller is told neither of the things on them nor of the edge."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from benchmarks.depth.cell import object_options, run_command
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


class Scene(NamedTuple):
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


def draw_scene(obj: PushObject, kinds: Sequence[PropName], has_late_thing: bool, random: np.random.Generator) -> Scene:
    """A way of 40 to 65 cm across the workspace, an edge, and these things beside the way.

    If it `has_late_thing`, the first is put down late, nearer the goal than the start. The start and the goal are
    free, but there need not be a route between them.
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
            return Scene(start, goal, props, edge)


def push(object_folder: Path, folder: Path, number: int, seed: int) -> TrialRecord | str:
    """The trial in scene `number`, or the line with which it was refused. In every fifth, the object has no mesh.

    The results are kept in `folder`, and used again.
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
