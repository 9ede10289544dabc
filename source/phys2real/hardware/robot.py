"""`Robot`: one connection to an arm and its tracker, through which a program looks at the table and pushes objects."""

import atexit
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.files import require_writable
from phys2real.core.reports import REPORT_FILE
from phys2real.core.text import listed
from phys2real.hardware.arm_client import next_target
from phys2real.hardware.arming import Operator
from phys2real.hardware.arrangement import ArrangementRunner
from phys2real.hardware.connecting import connect_cell
from phys2real.hardware.connection_plan import ConnectionPlan
from phys2real.hardware.inventory import KnownObjects, TableObject
from phys2real.hardware.lookout import Lookout
from phys2real.hardware.messages import Readiness
from phys2real.hardware.records import MAX_TRIALS, Arrangement, DeploymentFolder
from phys2real.hardware.session import Spectator, TrialSession, require_ready
from phys2real.hardware.simulated_cell.table_truth import TableTruth
from phys2real.hardware.standard_trial import DryRun
from phys2real.task.goals import Goal, read_goal


class Robot:
    """An arm with its tracker. `phys2real.connect` makes one; use it in a `with` block, from the main thread.

    Poses are (x, y, yaw) in the robot's base frame, in metres and radians. The arm moves only inside a call, under
    every safety check, and a real one only once the operator has armed it. Any stop disarms it.

    Args:
        plan: The checked connection.
        folder: A free path for the logs and the report.
        spectator: Shows the trials as they run.
        resources: What the connection needs while it is open. It is closed last.
    """

    def __init__(
        self, plan: ConnectionPlan, folder: Path, spectator: Spectator | None = None, resources: ExitStack | None = None
    ) -> None:
        options = plan.workcell.options
        with ExitStack() as stack:
            stack.enter_context(resources or ExitStack())
            require_writable(folder, "Choose another --out.")
            cell = connect_cell(options.robot, plan.deployment.cell, plan.contents, plan.flaws)
            arm, self.simulator = stack.enter_context(cell)
            """The simulated cell, whose `truth` and `move` read and change its table. None for a real arm."""
            operator = Operator() if self.simulator is None else None
            logs = DeploymentFolder(folder)
            self.session = TrialSession(arm, plan.deployment, logs, operator, options.record_frames, spectator)
            self.inventory = KnownObjects(plan, self.session)
            self.lookout = Lookout(self.session, self.inventory)
            self._truth = None if self.simulator is None else TableTruth(self.simulator)
            stack.callback(self.session.write_report)
            self._connection: ExitStack | None = stack.pop_all()
        self._arrangements = 0
        atexit.register(self.close)

    @property
    def folder(self) -> Path:
        """Where the logs are."""
        return self.session.folder.path

    @property
    def report(self) -> Path:
        """The path of the HTML report, which is written after each call that moves and when the connection closes."""
        return self.folder / REPORT_FILE

    def look(self) -> list[TableObject]:
        """Find the objects on the table. Each keeps its name, and stays equal to itself, from look to look.

        If the arm is armed and may be hiding an object, it first moves aside.

        Raises:
            Phys2RealError: The arm or the tracker is not ready, or the connection is closed.
        """
        with self._calling():
            return self.inventory.table_objects(self.lookout.look())

    def push(self, obj: TableObject | str, goal: Any) -> Arrangement:
        """Push one object to its goal. This is `arrange({obj: goal})`."""
        return self.arrange({self._name_of(obj): goal})

    def arrange(self, goals: Mapping[TableObject, Any] | Mapping[str, Any]) -> Arrangement:
        """Push objects to their goals, in whatever order works, and return once the arm is at rest.

        An object without a goal may be pushed out of the way, and is then put back. If it lies on another's goal, it
        stays aside. After a safety stop, the result's `success` is false, and its `stop` and `detail` say why.

        Args:
            goals: For objects from `look`, or their names: a pose (x, y, yaw), a position (x, y) at which any yaw will
                do, or a `Region`.

        Raises:
            InputError: Nothing has moved. An object is not on the table or would topple, goals overlap or are out of
                reach, there is no plan, or the operator did not arm the arm.
            Phys2RealError: The cell is not ready, an object was taken away, the arm or the method failed, or the
                connection is closed.
        """
        with self._calling():
            wanted = self._read_goals(goals)
            if self._arrangements >= MAX_TRIALS:
                raise Phys2RealError(f"One folder holds at most {MAX_TRIALS} arrangements. Connect again.")
            view = self.lookout.look()
            may_be_hidden = not self.lookout.is_aside and view.hidden & wanted.keys()
            runner = None if may_be_hidden and not self.session.is_armed else self._plan(wanted, view)
            if runner is None or (runner.move is not None and not self.session.is_armed):
                runner = self._plan(wanted, self.lookout.look_armed())
            self._arrangements += 1
            try:
                return runner.run(self._arrangements)
            finally:
                self.session.write_report()

    def dry_run(self, goals: Mapping[TableObject, Any] | Mapping[str, Any]) -> DryRun | None:
        """Make the checks and the plan of `arrange`, and one step of its first move, but move nothing.

        It raises what `arrange` would before it moves. The result is None if every object is at its goal already.
        """
        with self._calling():
            view = self.lookout.look(aside=False)
            move = self._plan(self._read_goals(goals), view).move
            if move is None:
                return None
            period, absent = self.session.deployment.period, tuple(view.missing)
            ready = self.session.arm.preflight(period, move.name, landing=move.landing, absent=absent)
            require_ready(ready)
            assert ready.pose is not None and ready.landing is not None
            return DryRun(ready.checks, ready.landing, next_target(move.controller, ready.pose, ready.landing))

    def close(self) -> None:
        """Write the report, give the arm its own settings back, and disconnect. Leaving the `with` block does this."""
        _require_main_thread()
        connection, self._connection = self._connection, None
        if connection is not None:
            atexit.unregister(self.close)
            with connection:
                self.session.ask_to_release_button()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Guard a call. Ctrl-C, or a bug, may leave a request unanswered, and so closes the connection."""
        if self._connection is None:
            raise Phys2RealError(
                "The connection to the robot is closed. Make the call inside the `with` block, or connect again."
            )
        _require_main_thread()
        try:
            yield
        except Phys2RealError:
            raise
        except BaseException:
            self.close()
            raise

    def _plan(self, goals: Mapping[str, Goal], view: Readiness) -> ArrangementRunner:
        for name in goals:
            if name not in view.poses:
                present = f"The table holds {listed(list(view.poses))}." if view.poses else "The table is empty."
                raise InputError(f"{name!r:.80} is not on the table. {view.missing.get(name, present)}")
            if refusal := self.inventory.models[name].refusal:
                raise InputError(refusal if name in refusal else f"{name} cannot be pushed. {refusal}")
        return ArrangementRunner(self.session, self.inventory, self.lookout, goals, view, self._truth)

    def _read_goals(self, goals: object) -> dict[str, Goal]:
        if not (isinstance(goals, Mapping) and goals):
            raise InputError(f"Give a dict from one or more objects to their goals, not {goals!r:.80}.")
        wanted: dict[str, Goal] = {}
        for obj, goal in goals.items():
            name = self._name_of(obj)
            if name in wanted:
                raise InputError(f"{name} has two goals. Give one.")
            wanted[name] = read_goal(goal, f"The goal of {name:.80}")
        return wanted

    @staticmethod
    def _name_of(obj: object) -> str:
        if isinstance(obj, TableObject):
            return obj.name
        if not isinstance(obj, str):
            raise InputError(f"{obj!r:.80} is not an object. Give one that `look` returned, or its name.")
        return obj


def _require_main_thread() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise InputError("Only the main thread can pass Ctrl-C on to the arm. Call the robot from there.")
