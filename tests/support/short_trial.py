"""The trial that the tests of stops, sessions and connections stage."""

from dataclasses import replace
from types import SimpleNamespace

from phys2real import Belief
from phys2real.hardware.simulated_cell.setups import TrialSetup
from phys2real.task.settings import Tolerances

GOAL = (0.5, -0.2, 0.0)
TOLERANCES = Tolerances()
PRIOR = Belief((0.0, 0.04), (0.005, 0.014))
# The rod is already above its landing spot, behind the T's bar, which keeps these trials short.
STAGING = TrialSetup(pose=(0.5, 0.2, 0.0), tip=(0.5, 0.34, 0.08), com=(0.0, 0.04), mass=0.34)
LOW_START = replace(STAGING, tip=(0.5, 0.34, 0.045))
"""For an arm that was told of a `thin` object. Its descent then takes half as long."""


def thin(obj):
    """The object, as if it were 5 mm high."""
    return obj.model_copy(update={"height": 0.005})


def scripted(choose):
    """A stand-in for a controller, whose target is `choose(pusher_xy)`."""
    return SimpleNamespace(
        reset=lambda *arguments: None,
        obstacles=(),
        step=lambda pose, pusher_xy, between: choose(pusher_xy),
        prior=PRIOR,
        belief=PRIOR,
        ensemble_belief=None,
        is_probing=False,
    )


def heading(x, y):
    """A stand-in for a controller that always steps by this much [m]."""
    return scripted(lambda pusher_xy: (pusher_xy[0] + x, pusher_xy[1] + y))
