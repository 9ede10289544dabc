"""`phys2real check-arm`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from phys2real.commands.config import CommandConfig, json_option
from phys2real.commands.output import print_json
from phys2real.core.errors import Phys2RealError
from phys2real.core.options import cell_option, option, robot_option
from phys2real.core.terminal import note
from phys2real.objects.model import find_object
from phys2real.objects.pusher import Pusher
from phys2real.perception.cell_layout import UdpSettings

if TYPE_CHECKING:
    from phys2real.hardware.cell import Cell
    from phys2real.hardware.messages import Readiness


@dataclass(frozen=True, kw_only=True)
class CheckArmConfig(CommandConfig):
    """Test that an arm's driver keeps to the Arm protocol. It needs no tracker, calibration or object.

    The arm is first only read. Once you have armed it, its tip moves by 15 mm along each axis, at 2 cm/s.
    """

    robot: str = robot_option()
    cell: Path | None = cell_option()
    dry_run: bool = option("Only read the arm, and move nothing.", False)
    json: bool = json_option()

    def main(self, stdout: TextIO) -> None:
        from phys2real.hardware.connecting import find_cell

        cell = find_cell(self.robot, self.cell, Pusher())
        outcome = self._test(cell)
        failure = outcome.failure
        if self.json:
            print_json(stdout, {"ok": failure is None, "checks": [asdict(check) for check in outcome.checks]})
        else:
            for check in outcome.checks:
                if check is not failure:
                    print(f"{check.status:>7}  {check.name}: {check.detail}", file=stdout)
            if failure is None:
                scope = "the checks that move nothing" if self.dry_run else "the conformance test"
                print(f"{cell.arm.driver} passes {scope}.", file=stdout)
        if failure is not None:
            raise Phys2RealError(f"{cell.arm.driver} fails the check '{failure.name}'. {failure.detail}")

    def _test(self, cell: "Cell") -> "Readiness":
        from phys2real.hardware.arming import Operator
        from phys2real.hardware.connecting import open_cell
        from phys2real.hardware.simulated_cell.setups import empty_setup

        no_tracker = UdpSettings.model_construct(port=0)  # any free port of the loopback, to which nothing sends
        cell = cell.model_copy(update={"tracker": no_tracker})
        with open_cell(self.robot, cell, None, find_object("tblock"), None) as (arm, simulator):
            if simulator is not None:
                simulator.stage(empty_setup(cell))
                return arm.check_conformance(may_move=not self.dry_run)
            outcome = arm.check_conformance(may_move=False)
            if self.dry_run or outcome.failure is not None:
                return outcome
            (place,) = (check.detail for check in outcome.checks if check.name == "read")
            note(f"The driver reports the {place}. Go on only if that is where it is.")
            operator = Operator()
            operator.instructions = (
                "A faulty driver can make the arm jump. Limit its speed, clear the cell and keep a hand at the "
                "stop button."
            )
            operator.arm()
            return arm.check_conformance(may_move=True)
