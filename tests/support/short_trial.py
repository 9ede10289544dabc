"""The trial that the tests of stops, sessions and connections stage."""

from phys2real import Belief
from phys2real.hardware.simulated_cell.setups import TrialSetup
from phys2real.task.settings import Tolerances

GOAL = (0.5, -0.2, 0.0)
TOLERANCES = Tolerances()
PRIOR = Belief((0.0, 0.04), (0.005, 0.014))
# The rod is already above its landing spot, behind the T's bar, which keeps these trials short.
STAGING = TrialSetup(pose=(0.5, 0.2, 0.0), tip=(0.5, 0.34, 0.08), com=(0.0, 0.04), mass=0.34)
