"""ManiSkill's PushT-v1: a Panda's stick has 5 s to push a T until it covers 90% of its goal."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.outside.arms import ArmBenchmark, ScoringOptions, scoring_cli
from benchmarks.side_environment import TOOLS, install, serving
from phys2real import Controller
from phys2real.core.errors import Phys2RealError

REQUIREMENTS = ("mani-skill==3.0.1", "torch==2.11.0")
OUTLINE = (
    *((-0.1, -0.0625), (0.1, -0.0625), (0.1, -0.0125), (0.025, -0.0125)),
    *((0.025, 0.1375), (-0.025, 0.1375), (-0.025, -0.0125), (-0.1, -0.0125)),
)
STICK_RADIUS = 0.008
LONGEST_OFFSET = 0.1
RATE = 20
"""These four are the benchmark's [m, Hz]."""


def software_vulkan() -> dict[str, str]:
    """The variables that select Mesa's Vulkan driver for the CPU. ManiSkill needs one even to draw nothing."""
    prefix = TOOLS / "lavapipe"
    if not prefix.exists():
        if not shutil.which("micromamba"):
            raise Phys2RealError("ManiSkill needs a Vulkan driver. Install micromamba, which then fetches one.")
        packages = ["mesa-lavapipe", "libvulkan-loader"]
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
    return {"VK_ICD_FILENAMES": os.pathsep.join(map(str, prefix.glob("share/vulkan/icd.d/lvp_icd*.json")))}


def score(options: ScoringOptions) -> dict[str, Any]:
    seeds = options.seeds
    controller = Controller.load(
        options.run, method=options.method, object=OUTLINE, pusher_radius=STICK_RADIUS, speed=0.5, rate=RATE
    )
    server = Path(__file__).with_name("maniskill_server.py")
    with serving(install("maniskill", *REQUIREMENTS), server, software_vulkan()) as ask:
        return ArmBenchmark("ManiSkill PushT-v1", ask, controller, LONGEST_OFFSET, 1).score(seeds)


cli = scoring_cli(score)
