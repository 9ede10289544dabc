"""A table in plain MuJoCo, with its default contacts and a true friction cone. Nothing is fitted to it.

The object stands on three to five small feet, in random places. Friction differs from foot to foot and over the table.
The rod is a servo that is sent its targets late, and the tracker's poses are late and noisy.
"""

import math
from collections import deque

import mujoco
import numpy as np
import shapely

from benchmarks.tables.shapes import HEIGHT, Shape, points_in
from phys2real import Controller
from phys2real.geometry.arrays import Array
from phys2real.geometry.poses import Pose, polar, rotate, to_base_frame
from phys2real.task.settings import TaskSettings

TICK = 0.02
"""The time between two tracked poses [s]."""
FOOT_RADIUS = 0.003
GROUND_CLEARANCE = 0.001
"""The boxes are this far above the table [m]. They meet it if the object rocks."""
STANDING_MARGIN = 0.004
"""The CoM is at least this far inside the feet [m]."""
FOOT_UNEVENNESS = 0.1
TABLE_UNEVENNESS = 0.2
"""Friction is up to this share above or below its mean."""
TABLE_WAVELENGTH = 0.3
MOST_POSE_LATENCY = 0.1
MOST_COMMAND_LATENCY = 0.04
_SERVO_STIFFNESS = 4000.0
_SETTINGS = TaskSettings()
_STILL_SECONDS = 3.0

_XML = """
<mujoco>
  <option timestep="0.002" cone="elliptic" integrator="implicitfast"/>
  <worldbody>
    <geom type="plane" size="2 2 1" friction="{table_friction}"/>
    <body name="object" pos="{x} {y} 0" quat="{cos} 0 0 {sin}">
      <freejoint/>
      <inertial pos="{com_x} {com_y} {com_z}" mass="{mass}" diaginertia="{tilting} {tilting} {turning}"/>
      {geoms}
    </body>
    <body gravcomp="1">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <geom type="capsule" size="{rod_radius}" fromto="0 0 0.012 0 0 0.1" mass="1"
            priority="2" friction="{rod_friction}"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="x" kp="{stiffness}" kv="{damping}"/>
    <position joint="y" kp="{stiffness}" kv="{damping}"/>
  </actuator>
</mujoco>
"""


def _draw_feet(outline: shapely.Polygon, com: Array, random: np.random.Generator) -> Array | None:
    """Places (3 to 5, 2) under the object that it stands on firmly, or None if there seem to be none."""
    count = int(random.integers(3, 6))
    for feet in points_in(outline.buffer(-FOOT_RADIUS), 200 * count, random).reshape(-1, count, 2):
        if shapely.MultiPoint(feet).convex_hull.buffer(-STANDING_MARGIN).contains(shapely.Point(com)):
            return feet
    return None


def _geoms(shape: Shape, feet: Array) -> str:
    """The feet come first."""
    geoms = [f'<geom size="{FOOT_RADIUS}" pos="{x} {y} {FOOT_RADIUS}" priority="1"/>' for x, y in feet]
    for left, bottom, right, top in shape.boxes:
        middle = f"{(left + right) / 2} {(bottom + top) / 2} {GROUND_CLEARANCE + HEIGHT / 2}"
        size = f"{(right - left) / 2} {(top - bottom) / 2} {HEIGHT / 2}"
        geoms.append(f'<geom type="box" pos="{middle}" size="{size}" friction="0.3"/>')
    return "".join(geoms)


def _draw_pose(shape: Shape, random: np.random.Generator) -> Pose:
    """A pose with the centroid in the goal area."""
    (centroid,) = points_in(_SETTINGS.goal_area.region.buffer(-0.001), 1, random)
    yaw = random.uniform(-math.pi, math.pi)
    x, y = (centroid - rotate(shape.obj.centroid[:2], yaw)).tolist()
    return x, y, yaw


class Table:
    """One trial's world, with a random start and goal. The same `seed` gives the same one."""

    def __init__(self, shape: Shape, seed: int) -> None:
        random = np.random.default_rng([seed, 1])
        outline = shapely.Polygon(shape.obj.outline)
        feet = None
        while feet is None:
            (self.com,) = points_in(shapely.Polygon(shape.obj.com_region), 1, random)
            feet = _draw_feet(outline, self.com, random)
        self.obj = shape.obj
        self.goal = _draw_pose(shape, random)
        x, y, yaw = start = _draw_pose(shape, random)
        beside = shapely.Polygon(to_base_frame(shape.obj.outline, start)).buffer(0.04).exterior.buffer(0.01)
        (rod,) = points_in(beside & _SETTINGS.workspace.region, 1, random)

        mass = random.uniform(0.2, 1.0)
        table_friction = random.uniform(0.3, 0.7)
        turning = mass * shape.obj.gyration_radius**2
        parts = {
            "geoms": _geoms(shape, feet),
            **{"x": x, "y": y, "cos": math.cos(yaw / 2), "sin": math.sin(yaw / 2)},
            **{"com_x": self.com[0], "com_y": self.com[1], "com_z": HEIGHT / 2},
            **{"mass": mass, "turning": turning, "tilting": 0.55 * turning, "table_friction": table_friction},
            **{"rod_radius": _SETTINGS.pusher.radius, "rod_friction": random.uniform(0.2, 0.8)},
            **{"stiffness": _SERVO_STIFFNESS, "damping": _SERVO_STIFFNESS * random.uniform(0.03, 0.08)},
        }
        self._model = mujoco.MjModel.from_xml_string(_XML.format(**parts))
        self._data = mujoco.MjData(self._model)
        self._data.qpos[-2:] = self._data.ctrl[:] = rod
        mujoco.mj_step(self._model, self._data, 100)  # it settles on its feet

        self._feet = slice(1, 1 + len(feet))
        self._foot_friction = table_friction * (1 + FOOT_UNEVENNESS * random.uniform(-1, 1, len(feet)))
        self._waves = polar(math.tau / TABLE_WAVELENGTH, random.uniform(0, math.tau, 2))
        self._pose_latency = random.uniform(0, MOST_POSE_LATENCY)
        self._command_latency = random.uniform(0, MOST_COMMAND_LATENCY)
        self._noise = random.uniform(0, (0.001, math.radians(0.6)))[[0, 0, 1]]
        self._random = random
        self._poses = deque([self.pose], maxlen=round(MOST_POSE_LATENCY / TICK) + 2)

    @property
    def pose(self) -> Array:
        """The object's true pose (3,)."""
        x, y, _, w, *_, z = self._data.qpos[:7]
        return np.array([x, y, 2 * math.atan2(z, w)])

    def _tracked_pose(self) -> Array:
        poses = np.unwrap(self._poses, axis=0)
        ages = TICK * np.arange(len(poses))
        late = [np.interp(self._pose_latency, ages, part[::-1]) for part in poses.T]
        return late + self._noise * self._random.normal(size=3)

    def _follow(self, target: Array, period: float) -> list[Array]:
        """Send the rod to a target. Returns the rows that `Controller.step` takes as `between`."""
        start = self._data.ctrl.copy()
        rows = []
        for t in TICK * np.arange(1, round(period / TICK) + 1):
            here = np.sin(self._data.geom_xpos[self._feet, :2] @ self._waves.T).mean(axis=1)
            self._model.geom_friction[self._feet, 0] = self._foot_friction * (1 + TABLE_UNEVENNESS * here)
            self._data.ctrl[:] = start + (target - start) * max(t - self._command_latency, 0.0) / period
            mujoco.mj_step(self._model, self._data, round(TICK / self._model.opt.timestep))
            self._poses.append(self.pose)
            rows.append(np.r_[max(period - t, 0.0), self._tracked_pose(), self._data.qpos[-2:]])
        return rows

    def push(self, controller: Controller, seconds: float, is_dense: bool = True) -> None:
        """Run a trial. It ends early once the rod has been held still for a while."""
        controller.reset(self.goal)
        rows = [np.r_[0.0, self._tracked_pose(), self._data.qpos[-2:]]]
        targets: deque[tuple[float, float]] = deque(maxlen=round(_STILL_SECONDS / controller.period))
        for _ in range(round(seconds / controller.period) + 1):
            targets.append(controller.step(rows[-1][1:4], rows[-1][4:], rows if is_dense else None))
            if len(targets) == targets.maxlen and np.ptp(targets, axis=0).max() < 1e-6:
                return
            rows = self._follow(np.array(targets[-1]), controller.period)
