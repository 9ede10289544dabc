"""Looking at the table between two pushes, with the arm out of the way if it may move."""

from phys2real.core.stops import Stop, stop_condition
from phys2real.core.terminal import note
from phys2real.hardware.inventory import KnownObjects
from phys2real.hardware.messages import Readiness
from phys2real.hardware.session import NotReadyError, TrialSession


class Lookout:
    """Finds the objects, and lifts the pusher or moves the arm aside so that it hides none.

    Args:
        session: Gives the arm, and says whether it is armed.
        inventory: It is told of each object that a depth camera sees for the first time.
    """

    def __init__(self, session: TrialSession, inventory: KnownObjects) -> None:
        self._session = session
        self._inventory = inventory
        self.is_aside = session.operator is None
        """Whether the arm is known to be out of the camera's way. A simulated one begins there."""
        self._has_checked_arm = False
        self._missing: set[str] = set()
        self._remarks: set[str] = set()

    def look(self, aside: bool = True) -> Readiness:
        """Check the cell and find the objects. Raises `NotReadyError` if a check fails or the arm stops.

        If `aside` and the arm is armed, it first gets out of the camera's way.
        """
        if aside:
            self._make_way()
        return self._take_in(self._session.checked(self._look))

    def look_armed(self) -> Readiness:
        """Have the operator arm the arm, and `look` with it out of the way. Raises `NotArmedError` otherwise."""
        while True:
            view = self._take_in(self._session.armed(self._look))
            if not self.is_aside:
                view = self.look()
            if self._session.is_armed:
                return view

    def withdraw(self, aside: bool) -> Stop | None:
        """Lift the pusher, and if `aside`, get out of the camera's way. A stop disarms the arm, and is returned."""
        assert self._session.is_armed
        stop = self._session.arm.withdraw(aside)
        if stop is None:
            self.is_aside |= aside
            return None
        self._session.disarm()
        if stop_condition(stop.reason).kind == "signal":
            raise KeyboardInterrupt
        return stop

    def _make_way(self) -> None:
        if self.is_aside or not (self._session.is_armed and self._has_checked_arm):
            return
        stop = self.withdraw(aside=True)
        if stop is not None and stop.reason != "no_route":
            raise NotReadyError(stop)
        if stop is not None:
            note(f"Warning: the arm could not get out of the camera's way. {stop.detail}")

    def _look(self) -> Readiness:
        view = self._session.arm.look()
        self._has_checked_arm = view.failure is None
        return view

    def _take_in(self, view: Readiness) -> Readiness:
        cell = self._session.deployment.cell
        self._inventory.learn_new(view)
        if self._session.deployment.cell != cell:  # a tall object has narrowed the workspace
            return self._take_in(self._session.checked(self._look))
        for remark in view.passed_over:
            if remark not in self._remarks:
                note(f"Warning: {remark}")
        self._remarks.update(view.passed_over)
        if self._session.deployment.cell.has_depth_camera:
            return view
        # A marker that is not seen may still be on the table, so the operator hears of it before the arm moves again.
        for name in view.missing.keys() - self._missing:
            note(f"Warning: the tracker does not see {name}, so the arm takes it to be off the table.")
            self._session.disarm()
        self._missing = set(view.missing)
        return view
