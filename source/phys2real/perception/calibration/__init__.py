"""Where the tracker is beside the robot, and the marker on the object: the file, its use, and how it is measured."""

from phys2real.perception.calibration.record import Calibration, make_calibration, read_calibration

__all__ = ["Calibration", "make_calibration", "read_calibration"]
