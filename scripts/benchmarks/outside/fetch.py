"""Gymnasium-Robotics' FetchPush: a closed gripper has 2 s to push a cube to within 5 cm of its goal."""

from pathlib import Path
from typing import Any

from benchmarks.outside.arms import ArmBenchmark, ScoringOptions, scoring_cli
from benchmarks.side_environment import install, serving
from phys2real import Controller

REQUIREMENTS = ("gymnasium-robotics==1.4.2", "mujoco==3.3.7")  # it fails to start on MuJoCo 4
OUTLINE = ((-0.025, -0.025), (0.025, -0.025), (0.025, 0.025), (-0.025, 0.025))
LONGEST_OFFSET = 0.05
RATE = 25
"""These three are the benchmark's [m, Hz]."""
FINGERS_RADIUS = 0.018
"""The closed fingers are a rectangle of 27 x 30 mm. A disc of this radius is as wide on average [m]."""
WORKSPACE = ((0.3, -0.35), (0.9, -0.35), (0.9, 0.35), (0.3, 0.35))
"""The table, and 5 cm beyond its near and far edges [m]."""
ACTIONS_PER_STEP = 2


def score(options: ScoringOptions) -> dict[str, Any]:
    seeds = options.seeds
    controller = Controller.load(
        options.run,
        method=options.method,
        object=OUTLINE,
        pusher_radius=FINGERS_RADIUS,
        workspace=WORKSPACE,
        speed=0.5,
        rate=RATE / ACTIONS_PER_STEP,
    )
    with serving(install("fetch", *REQUIREMENTS), Path(__file__).with_name("fetch_server.py")) as ask:
        return ArmBenchmark("FetchPush-v4", ask, controller, LONGEST_OFFSET, ACTIONS_PER_STEP).score(seeds)


cli = scoring_cli(score)
