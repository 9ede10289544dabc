"""Line up three objects that the robot has never seen, by depth alone. docs/tidying.md explains it."""

from pathlib import Path

import phys2real

letters = Path(__file__).parents[1] / "usd_assets/letters"
table = {letters / "D": (0.45, 0.28, 2.6), letters / "T": (0.6, 0.02, 0.7), letters / "Y": (0.47, -0.24, -1.0)}

with phys2real.connect("sim", tracker="depth", on_table=table) as robot:
    objects = sorted(robot.look(), key=lambda obj: obj.pose[1])
    result = robot.arrange({obj: (0.5, 0.2 * (place - 1), 0.0) for place, obj in enumerate(objects)})
print("Tidy." if result.success else result.detail, f"Report: {robot.report}")
