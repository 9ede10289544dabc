"""Running a policy at another speed or rate than it was trained at.

Slow pushing is quasi-static, so a policy's moves are right at any speed. What does not scale is the delay. At 0.25 m/s,
a pose that is 150 ms old and an arm that trails its target by 100 ms leave 6 cm of the pusher's path unaccounted for.
So `Pacer` is a Smith predictor: it plays that path on the planar kernel, and shows the policy the state in which its
next move will begin. The delays need not be known: the arm's shows in the pusher's position, and the
tracker's is estimated from the pushes.

Arrays have one row for each environment. Positions are in the robot's base frame [m].
"""

import math
from collections import deque
from collections.abc import Callable

import numpy as np

from phys2real.core.belief import Beliefs
from phys2real.core.processes import start_warp_quietly
from phys2real.geometry.arrays import Array
from phys2real.geometry.offsets import with_offset, without_offset
from phys2real.geometry.outlines import signed_distance
from phys2real.geometry.poses import dot, length, limit_length, pose_error, rotate, to_object_frame, wrap
from phys2real.objects.feet import ELLIPSOID, Mechanics
from phys2real.runs.run import ConfiguredRun
from phys2real.task.scene import Frame
from phys2real.task.settings import QUASI_STATIC_SPEED

OLDEST_POSE = 0.2
"""A tracked pose is taken to be at most this old [s], unless the task's `pose_latency` is more."""
LONGEST_LAG = 0.2
"""The pusher is taken to reach a target at most this long after its set point does [s]."""
_COMMITTED = 0.5
"""The pusher covers about this share of the way to its set point, whatever it is told now."""
_SETTLING_SECONDS = 0.08
"""A push may be faster than `QUASI_STATIC_SPEED` by the pose error over this time [s]."""
_SAMPLES = 5
"""The number of points on the pusher's past path."""
_LATENCIES = 21
"""The number of ages of a pose that are compared."""
_USUAL_LATENCY = 0.06
_PRIOR_MISFIT = 0.02
"""Before any push, an age is taken to misfit by this much for each second from the usual one [m/s]."""
_LEAST_MOTION = 0.006
"""An object whose pose changes by less than this between two decisions may be at rest [m]."""
_WORST_GAP = 0.01
"""A greater gap or overlap counts as only this much, since the pusher may have left the object [m]."""
_USUAL_SUPPORT = 1.1
_USUAL_FRICTION = 0.4
"""The prediction's support radius in radii of gyration, and its coefficient of friction at the pusher."""


class Pacer:
    """Keeps track of where the pushers are bound, and asks a policy for its moves from there."""

    def __init__(self, run: ConfiguredRun, num_envs: int) -> None:
        start_warp_quietly()
        self.run = run
        """It may be replaced by one with another outline."""
        period = run.settings.period
        self._ages = np.linspace(0.0, max(OLDEST_POSE, run.settings.randomisation.pose_latency[1]), _LATENCIES)
        self._misfits = np.tile(_PRIOR_MISFIT * np.abs(self._ages - _USUAL_LATENCY), (num_envs, 1))
        """For each of those ages of a pose, how badly the pusher of that moment has fitted the poses so far [m]."""
        self._last_pose: Array | None = None
        self._pushers: deque[Array] = deque(maxlen=math.ceil(self._ages[-1] / period) + 1)
        self._lag_shares = (LONGEST_LAG / period - np.arange(math.ceil(LONGEST_LAG / period - 1e-9))).clip(max=1.0)
        self._travels = np.zeros((len(self._lag_shares), num_envs))
        """How far each set point moved in each of the latest steps, the newest first."""
        self._aim: Array = np.zeros((num_envs, 2))
        self._longest_steps: Array = np.zeros(num_envs)
        self._steps_to_decision = 0

    def set_points(self, pusher: Array, last_target: Array, was_moved: np.ndarray) -> Array:
        """Take in a control step, and return the points (n, 2) from which the next moves start.

        That is the last target, unless the pusher has had time to get there and has not, as when friction holds it.

        Args:
            pusher: The pushers' positions (n, 2).
            last_target: Their last targets (n, 2).
            was_moved: Whether (n,) someone else has moved each, so that its path is unknown.
        """
        for earlier in self._pushers:
            earlier[was_moved] = pusher[was_moved]
        self._pushers.append(pusher.copy())
        self._travels[:, was_moved] = 0.0
        if was_moved.any():
            self.decide_anew()
        return pusher + limit_length(last_target - pusher, self._lag_shares @ self._travels)

    def send(self, set_points: Array, targets: Array) -> Array:
        """Record the moves from `set_points` to `targets` (n, 2), and return the targets, within `greatest_lead`."""
        lead, move = set_points - self._pushers[-1], targets - set_points
        ahead = dot(lead, move) / length(move)
        room = (
            np.sqrt((ahead**2 + self.run.greatest_lead(self.run.longest_step) ** 2 - dot(lead, lead)).clip(min=0.0))
            - ahead
        )
        move = limit_length(move, room.clip(min=0.0))
        self._travels = np.vstack([length(move), self._travels[:-1]])
        return set_points + move

    def decide_anew(self) -> None:
        """Have the next `aim` ask the policy, as when its goal has changed."""
        self._steps_to_decision = 0

    def aim(self, act: Callable[[Frame, Beliefs], Array], frame: Frame, beliefs: Beliefs, goal: Array) -> Array:
        """Return the points (n, 2) to head for. The policy is asked once in `ConfiguredRun.steps_per_decision`.

        Args:
            act: The policy.
            frame: This step's measurements, with the set points as the last targets.
            beliefs: The beliefs about the centre of mass.
            goal: The poses (n, 3) that the policy aims for, near which the pusher slows down.
        """
        if self._steps_to_decision <= 0:
            correction = self.run.settings.twin.correction
            pusher = frame.pusher + _COMMITTED * (frame.last_target - frame.pusher)
            pose = self._predict(without_offset(frame.object_pose, correction), pusher, beliefs.mean)
            ahead = Frame(with_offset(pose, correction), pusher, pusher.copy())
            self._aim = act(ahead, beliefs)
            self._longest_steps = self._steps_near_goal(pose, frame.last_target, goal)
            self._steps_to_decision = self.run.steps_per_decision
        self._steps_to_decision -= 1
        return frame.last_target + limit_length(self._aim - frame.last_target, self._longest_steps)

    def _steps_near_goal(self, pose: Array, set_points: Array, goal: Array) -> Array:
        """The longest steps (n,) with which the last pushes are quasi-static, so that nothing slides past its goal."""
        obj, settings = self.run.obj, self.run.settings
        distance, angle = pose_error(pose, goal)
        speed = QUASI_STATIC_SPEED + (distance + obj.gyration_radius * angle) / _SETTLING_SECONDS
        to_outline = signed_distance(np.array(obj.outline), to_object_frame(set_points, pose)).distance
        return speed * settings.period + (to_outline - settings.pusher.radius).clip(min=0.0)

    def _pusher_at(self, ages: Array) -> Array:
        """Where the pushers were (n, k, 2) at these ages (n or 1, k) [s]. They go straight between two steps."""
        steps = np.arange(len(self._pushers))
        places = (steps[-1] - ages * self.run.settings.rate).clip(min=0.0)
        return np.maximum(1 - np.abs(places[..., None] - steps), 0.0) @ np.stack(self._pushers, axis=1)

    def _latencies(self, pose: Array) -> Array:
        """Take in the tracked poses (n, 3), and return their likeliest ages (n,) [s].

        While an object moves, the pusher touches it. So the age is the one at which the pusher best did so.
        """
        obj = self.run.obj
        if self._last_pose is not None:
            turn = wrap(pose[:, 2] - self._last_pose[:, 2])
            motion = length(pose[:, :2] - self._last_pose[:, :2]) + obj.gyration_radius * np.abs(turn)
            past = to_object_frame(self._pusher_at(self._ages[None]), pose[:, None])
            gaps = signed_distance(np.array(obj.outline), past).distance - self.run.settings.pusher.radius
            is_moving = motion > max(_LEAST_MOTION, self.run.stroke / 4)
            self._misfits += np.where(is_moving[:, None], np.abs(gaps), (-gaps).clip(min=0.0)).clip(max=_WORST_GAP)
        self._last_pose = pose
        return self._ages[self._misfits.argmin(axis=1)]

    def _predict(self, pose: Array, pusher: Array, com: Array) -> Array:
        """The objects' poses (n, 3) once the pushers have gone on to `pusher` (n, 2)."""
        from phys2real.sim.kernel import push_arrays  # loads Warp, which is not needed at the trained pace

        obj, radius, count = self.run.obj, self.run.settings.pusher.radius, len(pose)
        outline = np.array(obj.outline)
        past = self._pusher_at(self._latencies(pose)[:, None] * np.linspace(1.0, 0.0, _SAMPLES))
        # Noise may put the pusher inside the object at first. Coming in from outside, it pushes the object clear.
        distance, outward = signed_distance(outline, to_object_frame(past[:, 0], pose))
        outside = past[:, 0] + rotate(outward, pose[:, 2]) * (radius - distance).clip(min=0.0)[:, None]
        path = np.concatenate([outside[:, None], past, pusher[:, None]], axis=1)
        mechanics = Mechanics(
            com=com,
            support_radius=np.full(count, _USUAL_SUPPORT * obj.gyration_radius),
            feet=np.tile(ELLIPSOID, (count, 1, 1)),
            rod_friction=np.full(count, _USUAL_FRICTION),
            rod_creep=np.zeros(count),
        )
        return push_arrays(outline, np.array([radius]), path, pose, mechanics)[:, 0].astype(float)
