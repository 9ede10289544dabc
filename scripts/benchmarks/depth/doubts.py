"""Scenes that should make the tracker doubt. It may give the right pose or none, and must not give a wrong one."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.depth.scenes import REGION, Studio
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import wrap
from phys2real.geometry.transforms import planar_transform, transform
from phys2real.hardware.simulated_cell.rendering import Placed, RenderedBody
from phys2real.objects.model import load_object
from phys2real.perception.depth.registration import WRONG_SHIFT, WRONG_TURN
from phys2real.perception.depth.surface import SurfaceModel, level_pose, require_mesh
from phys2real.perception.depth.tracking import PoseEstimate, PoseTracker

KINDS = (
    "alone",
    "another object only",
    "a copy 15% larger or smaller only",
    "an exact copy too",
    "a hand over it",
    "a box before it",
)
_COLOUR = (0.7, 0.4, 0.2)


def hand() -> RenderedBody:
    """A flat hand and its forearm, which points along +x."""
    palm = trimesh.creation.icosphere(2).apply_scale((0.09, 0.045, 0.014))
    forearm = trimesh.creation.cylinder(0.03, segment=[(0.07, 0, 0.015), (0.3, 0, 0.1)])
    return RenderedBody(palm + forearm, (0.9, 0.7, 0.6))


def verdict(surface: SurfaceModel, finding: PoseEstimate, true_pose: Array | None) -> str:
    """Whether a pose that an arm would push by is "right", "wrong" or "none". Yaws of the same outline are equal."""
    if finding.pose is None or (finding.yaw_source is None and not surface.is_round):
        return "none"
    if true_pose is None:
        return "wrong"
    turn = float(wrap(finding.pose[2] - true_pose[2]))
    equal_turns = [each for each in np.radians(np.arange(-180, 181, 30)) if surface.looks_same_after(each)]
    is_turned = min(abs(turn - each) for each in equal_turns) > WRONG_TURN and not surface.is_round
    is_shifted = math.dist(surface.centre_at(finding.pose), surface.centre_at(true_pose)) > WRONG_SHIFT
    return "wrong" if is_turned or is_shifted else "right"


def count_verdicts(folders: list[Path], scenes: int, seed: int) -> dict[str, Counter[str]]:
    """For each of `KINDS`, the verdicts over so many random scenes of each object."""
    random = np.random.default_rng(seed)
    studio = Studio(seed)
    meshes = [require_mesh(folder) for folder in folders]
    bodies = [RenderedBody(mesh, _COLOUR) for mesh in meshes]
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in KINDS}
    for index, (folder, mesh, body) in enumerate(zip(folders, meshes, bodies, strict=True)):
        surface = SurfaceModel.of_mesh(mesh, load_object(folder).outline)
        for scene in range(scenes):
            x, y, yaw = random.uniform((0.45, 0.1, -math.pi), (0.65, 0.25, math.pi)).tolist()
            here = planar_transform((x, y, yaw), 0.0)
            true_pose = level_pose(x, y, yaw)
            other = bodies[(index + 1 + scene % (len(bodies) - 1)) % len(bodies)]
            scaled = RenderedBody(mesh.copy().apply_scale(1 + 0.15 * (-1) ** scene), _COLOUR)
            copy = Placed(body, planar_transform((0.68, -0.17, random.uniform(-3, 3)), 0.0))
            for kind, things, truth in (
                (KINDS[0], [Placed(body, here)], true_pose),
                (KINDS[1], [Placed(other, here)], None),
                (KINDS[2], [Placed(scaled, here)], None),
                (KINDS[3], [Placed(body, here), copy], None),
            ):
                finding = PoseTracker(surface, REGION, None, patience=1.0).update(studio.sight(*things))
                counts[kind][verdict(surface, finding, truth)] += 1

            # It is being followed when it is covered, and then is slid and turned by more than a wrong pose is off.
            over = transform((x + random.uniform(-0.03, 0.06), y + random.uniform(-0.06, 0.06), surface.height + 0.012))
            before = transform((x + surface.radius + 0.06, y + random.uniform(-0.08, 0.08), 0.1))
            box = RenderedBody(trimesh.creation.box((0.04, 0.16, 0.2)), _COLOUR)
            for kind, cover in ((KINDS[4], Placed(hand(), over)), (KINDS[5], Placed(box, before))):
                follower = PoseTracker(surface, REGION, None, patience=1.0)
                follower.update(studio.sight(Placed(body, here)))
                heading = random.uniform(0, math.tau)
                motion = np.array([0.004 * math.cos(heading), 0.004 * math.sin(heading), random.uniform(-0.05, 0.05)])
                for step in range(1, 7):
                    moved_x, moved_y, moved_yaw = ((x, y, yaw) + step * motion).tolist()
                    placed = Placed(body, planar_transform((moved_x, moved_y, moved_yaw), 0.0))
                    finding = follower.update(studio.sight(placed, cover))
                    counts[kind][verdict(surface, finding, level_pose(moved_x, moved_y, moved_yaw))] += 1
    return counts
