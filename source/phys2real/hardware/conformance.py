"""The conformance test of an arm's driver: the clauses of `Arm`, tried one after the other in the arm's process.

The first clauses only read. The others move the tip within 15 mm of where it is, at 2 cm/s and under the safety loop's
own checks. The first clause that fails ends the test, and the arm is then stopped with no further command.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np
from scipy.spatial.transform import Rotation

from phys2real.core.errors import Phys2RealError
from phys2real.core.stops import Stop
from phys2real.geometry.arrays import Array
from phys2real.geometry.boxes import MAX_BOXES
from phys2real.hardware.arm import reach_of
from phys2real.hardware.arm_control import TICK, ArmControl
from phys2real.hardware.arm_server import ArmServer
from phys2real.hardware.messages import CalibrationProgress, PolicyLink, PreflightCheck, Readiness
from phys2real.hardware.preflight import check_arm_at_rest, check_driver, require_true_reading
from phys2real.hardware.safety import KeepOutZone

STROKE = 0.015
SPEED = 0.02
"""The tip moves this far along each axis and back [m], at this speed [m/s]."""
LEAST_HEIGHT = 0.08
"""The tip must start this far above the table, and from any obstacle, so that a wrong move is stopped in time [m]."""
TILT = math.radians(5)
MAX_TILT_ERROR = math.radians(2)
MAX_ERROR = 0.004
"""At rest, the tip may be this far from its set point [m]."""
MAX_LAG = 0.25
"""The tip may follow its set point this much later [s]."""
MAX_CLOCK_ERROR = 0.2
"""The arm's clock may run fast or slow by this share."""
SETTLING_SECONDS = 0.4


class _BrokenClauseError(Phys2RealError):
    """The driver does not keep the clause that is being tried."""


def _require(condition: bool | np.bool_, complaint: str) -> None:
    if not condition:
        raise _BrokenClauseError(complaint)


def _in_words(error: Stop | Phys2RealError) -> str:
    if not isinstance(error, Stop):
        return str(error)
    if error.reason == "target_to_arm":
        return "The tip did not follow. Check that command and read use the same axes, units and point: the tip."
    return error.detail


class ConformanceTest:
    """Tries a connected arm's driver. Each clause is a method that returns what it measured.

    Args:
        server: The arm.
        pipe: The connection to the operator's process, which must answer while the arm moves.
        signals: A list to which this process's signal handler appends each stop signal that it receives.
    """

    def __init__(self, server: ArmServer, pipe: Connection, signals: list[int]) -> None:
        self._server = server
        self._signals = signals
        self._control = ArmControl(server, signals)
        self._link = PolicyLink[CalibrationProgress](pipe, server.cell.limits.policy_timeout, server.policy_wait)

    def run(self, may_move: bool) -> Readiness:
        """The outcome of each clause, up to the first that fails. Unless it `may_move`, only those that read."""
        clauses: dict[str, Callable[[], str]] = {"read": self._read, "rest": self._rest, "clock": self._clock}
        clauses |= {"reach": self._reach, "body": self._body}
        if may_move:
            clauses |= {"start": self._start, "follow": self._follow, "timing": self._timing, "hold": self._hold}
            clauses |= {"tilt": self._tilt} if self._server.driver.can_tilt else {}
            clauses |= {"stop": self._stop, "restart": self._restart, "close": self._close}
        outcomes = check_driver(self._server)
        try:
            for name, clause in clauses.items():
                if Readiness(outcomes).failure is not None:
                    break
                try:
                    outcomes.append(PreflightCheck(name, "ok", clause()))
                except (Stop, Phys2RealError) as error:
                    outcomes.append(PreflightCheck(name, "failed", _in_words(error)))
        finally:
            if self._control.is_held:
                self._control.command = None  # it may be what makes the arm run away
                with suppress(Stop, Phys2RealError):
                    self._server.driver.stop()
                self._control.halt(Stop("unfinished", ""))
        return Readiness(outcomes)

    def _read(self) -> str:
        server = self._server
        server.tick()
        state = server.state
        _require(np.isfinite([state.time, *state.tip, *state.force]).all(), "A reading is not finite.")
        is_rigid = np.allclose(state.orientation @ state.orientation.T, np.eye(3), atol=1e-3)
        _require(is_rigid and np.linalg.det(state.orientation) > 0, "The orientation is not a rotation matrix.")
        server.driver.check_pusher()
        detail = check_arm_at_rest(server).detail
        x, y, _ = server.state.tip.tolist()
        cell = server.cell
        is_free = not KeepOutZone(cell.obstacles, cell.pusher).forbids(server.state.tip[:2], LEAST_HEIGHT)
        _require(
            is_free and server.tip_height >= LEAST_HEIGHT and cell.workspace.contains(x, y, -STROKE),
            f"The driver reports the {detail}. If that is right, put it well inside the workspace, at least "
            f"{100 * LEAST_HEIGHT:.0f} cm from the table and the obstacles.",
        )
        return detail

    def _rest(self) -> str:
        _require(not self._server.driver.is_in_control, "is_in_control is True before start. It must be False.")
        drift = self._drift(self._server.tick)
        _require(drift <= MAX_ERROR / 2, f"The tip moved by {1000 * drift:.0f} mm before start. It must stand still.")
        return "nothing moves before start"

    def _clock(self) -> str:
        server = self._server
        readings = []
        for _ in range(round(SETTLING_SECONDS / TICK)):
            server.tick()
            readings.append((server.driver.read().time, time.monotonic(), server.state.time))
        by_arm, by_computer, by_simulator = np.subtract(readings[-1], readings[0])
        # A simulated arm may count either kind of time, or its states, of which some are sent while no time passes.
        least, most = sorted((by_computer, by_simulator if server.is_simulated else by_computer))
        _require(
            least * (1 - MAX_CLOCK_ERROR) <= by_arm <= (most + least * server.is_simulated) * (1 + MAX_CLOCK_ERROR),
            f"The arm's time advanced by {by_arm:.3g} in {least:.2f} s. Give seconds, or leave time out.",
        )
        return "it counts seconds"

    def _reach(self) -> str:
        x, y, z = self._server.state.tip.tolist()
        inner, outer = reach_of(self._server.cell, z, z + STROKE) or (math.inf, 0.0)
        _require(
            inner <= math.hypot(x, y) <= outer,
            "The driver's reach leaves out where the tip is, or just above it. Correct reach, or move the tip inwards.",
        )
        return "it includes where the tip is"

    def _body(self) -> str:
        server = self._server
        posture = server.posture
        boxes = posture[1:]
        has_volume = np.isfinite(boxes).all() and np.linalg.det(boxes[..., :3]).all()
        _require(has_volume and len(boxes) <= MAX_BOXES, f"Give at most {MAX_BOXES} boxes, each of a positive size.")

        def is_covered(point: Array) -> bool:
            within = np.linalg.solve(boxes[..., :3], (point - boxes[..., 3])[..., None])
            return bool((np.abs(within).max(axis=(1, 2)) <= 1).any())

        tip, axis = server.state.tip, server.state.orientation[:, 2]
        _require(not is_covered(tip), "A box holds the pusher's tip, so the camera would ignore the object. Shrink it.")
        beyond_flange = tip - (server.cell.pusher.length + 0.02) * axis
        _require(is_covered(beyond_flange), "No box holds what is just above the flange. Give them in the base frame.")
        return f"{len(boxes)} boxes hold the wrist and spare the tip" if len(boxes) > 1 else "a box holds the wrist"

    def _start(self) -> str:
        server = self._server
        self._home, self._rotation = server.state.tip, server.state.rotation
        self._control = ArmControl(server, self._signals)
        self._control.check_signals_and_fault()
        self._control.take()
        is_in_control = bool(server.driver.is_in_control)
        _require(is_in_control, "is_in_control is False after start. Set it once the arm follows.")
        self._drift(self._tick)
        jump = math.dist(server.state.tip, self._home)
        _require(jump <= MAX_ERROR, f"The tip moved by {1000 * jump:.0f} mm at start. It must hold its position.")
        return f"the tip holds its position, to within {1000 * jump:.1f} mm"

    def _follow(self) -> str:
        errors, lags = [], []
        for axis, direction in zip("zxy", np.eye(3)[[2, 0, 1]], strict=True):
            for start, end in ((0.0, STROKE), (STROKE, 0.0)):
                target = self._home + end * direction
                self._move(self._home + start * direction, target)
                lags.append(abs((target - self._server.state.tip) @ direction) / SPEED)
                self._settle(target, self._rotation)
                errors.append(math.dist(self._server.state.tip, target))
                moved = ", ".join(f"{1000 * each:z.0f}" for each in self._server.state.tip - self._home)
                _require(
                    errors[-1] <= MAX_ERROR,
                    f"Sent {1000 * end:.0f} mm along +{axis} from its start, the tip went to ({moved}) mm. Check the "
                    "axes, their units and the gains.",
                )
                require_true_reading(self._server)
        _require(max(lags) <= MAX_LAG, f"The tip lags by {max(lags):.2f} s. Stiffen the arm, or smooth its path less.")
        return f"along +z, +x and +y, to within {1000 * max(errors):.1f} mm, and at most {max(lags):.2f} s late"

    def _timing(self) -> str:
        server = self._server
        seconds = []
        for _ in range(round(SETTLING_SECONDS / TICK)):
            self._tick()
            began = time.perf_counter()
            server.driver.read()
            self._control.send(self._home, self._rotation, np.zeros(3))
            seconds.append(time.perf_counter() - began)
        # The quickest calls show what the driver needs. The others also show how busy this computer is.
        needed = float(np.quantile(seconds, 0.1))
        _require(needed < TICK, f"read and command take {1000 * needed:.0f} ms. Do not wait in them for the arm.")
        return f"read and command take {1000 * needed:.1f} ms"

    def _hold(self) -> str:
        self._control.send(self._home, self._rotation, np.array([0.0, 0.0, SPEED]))
        drift = self._drift(self._tick)
        _require(drift <= MAX_ERROR, f"Without commands the tip ran on by {1000 * drift:.0f} mm. It must come to rest.")
        return "without commands, the tip stays at the last one"

    def _tilt(self) -> str:
        turn = Rotation.from_euler("x", TILT)
        for first, last in ((0.0, 1.0), (1.0, 0.0)):
            for share in np.linspace(first, last, round(SETTLING_SECONDS / TICK)):
                self._tick()
                self._control.send(self._home, turn**share * self._rotation, np.zeros(3))
            self._settle(self._home, turn**last * self._rotation)
            error = (self._server.state.rotation.inv() * turn**last * self._rotation).magnitude()
            _require(error <= MAX_TILT_ERROR, f"The pusher is {math.degrees(error):.0f}° off. Or set can_tilt = False.")
        return f"the pusher leans by {math.degrees(TILT):.0f}° and back"

    def _stop(self) -> str:
        self._move(self._home, self._home + np.array([0.0, 0.0, STROKE / 2]))
        there = self._server.state.tip
        asked = Stop("settled", "")
        stop = self._control.halt(asked)
        if stop is not asked:
            raise stop
        self._drift(self._server.tick)
        beyond = math.dist(self._server.state.tip, there)
        allowed = MAX_ERROR + MAX_LAG * SPEED / 2
        _require(beyond <= allowed, f"After stop the tip moved by {1000 * beyond:.0f} mm. It must stay where it is.")
        return f"control is given up, {1000 * beyond:.1f} mm further on"

    def _restart(self) -> str:
        self._start()
        self._stop()
        return "it starts and stops a second time"

    def _close(self) -> str:
        self._server.disconnect_arm()
        return "no error"

    def _move(self, start: Array, end: Array) -> None:
        seconds = math.dist(start, end) / SPEED
        elapsed = 0.0
        while elapsed < seconds:
            elapsed = min(elapsed + self._tick(), seconds)
            self._control.send(start + (end - start) * elapsed / seconds, self._rotation, (end - start) / seconds)

    def _settle(self, tip: Array, rotation: Rotation) -> None:
        for _ in range(round(SETTLING_SECONDS / TICK)):
            self._tick()
            self._control.send(tip, rotation, np.zeros(3))

    def _drift(self, tick: Callable[[], float]) -> float:
        """How far the tip strays while nothing is commanded [m]. Watching ends early once that is a whole stroke."""
        began = self._server.state.tip
        farthest = 0.0
        for _ in range(round(SETTLING_SECONDS / TICK)):
            tick()
            farthest = max(farthest, math.dist(self._server.state.tip, began))
            if farthest > STROKE:
                break
        return farthest

    def _tick(self) -> float:
        seconds = self._control.tick()
        self._link.require_sign_of_life(CalibrationProgress(0, 1), self._server.state.time)
        return seconds
