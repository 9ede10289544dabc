"""Boxes on a table, and a pusher that is led through them by hand, for the tests of each engine."""

import numpy as np

from phys2real.objects.model import flat_object
from phys2real.objects.pusher import TIP_CLEARANCE
from phys2real.sim.world import Contacts, SimulatedObject, WorldSetup
from phys2real.task.settings import TaskSettings

SETTINGS = TaskSettings()
RADIUS = SETTINGS.pusher.radius
LOW = TIP_CLEARANCE


def box_at(x, y, half_length=0.04, half_width=0.04, height=0.03, **drawn):
    """A box of 300 g with its centre at (x, y). `drawn` replaces fields of `SimulatedObject`."""
    corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (half_length, half_width)
    obj = flat_object("box", tuple(map(tuple, corners.tolist())), height, 0.3)
    return SimulatedObject(obj, None, (x, y, 0.0), 0.3, (0.0, 0.0), 0.4, 0.5)._replace(**drawn)


def setup_of(trials, pusher_start, settings=SETTINGS, table=(), obstacles=()):
    """The setup of trials, each a list of objects. `pusher_start` is one (x, y, z) for all, or one for each."""
    starts = np.broadcast_to(np.array(pusher_start, float), (len(trials), 3))
    return WorldSetup(trials, starts, settings, table, [obstacles] * len(trials))


def lead_through(world, *waypoints, speed=0.08):
    """Move the pushers straight through waypoints (3,) or (n, 3), and wait for 0.4 s. Returns the `Motion`."""
    path = [world.pusher]
    for waypoint in waypoints:
        end = np.broadcast_to(waypoint, world.pusher.shape)
        samples = int(np.ceil(np.linalg.norm(end - path[-1], axis=1).max() / speed / world.interval))
        path.extend(np.linspace(path[-1], end, samples + 1)[1:])
    path.extend([path[-1]] * round(0.4 / world.interval))
    return world.step(np.stack(path, axis=1))


def failures_of(motion, trial=0):
    """For each cause of failure in one trial, the indices of its objects."""
    return {cause: np.flatnonzero(mask[trial]).tolist() for cause, mask in motion.failures.items() if mask[trial].any()}


def contacts_of(motion, trial=0):
    """The pairs of objects that touched in one trial, the objects that the pusher touched, and those of the flange."""
    contacts = Contacts(*(mask[trial] for mask in motion.contacts))
    assert np.array_equal(contacts.objects, contacts.objects.T)
    pairs = np.argwhere(np.triu(contacts.objects)).tolist()
    return pairs, np.flatnonzero(contacts.pusher).tolist(), np.flatnonzero(contacts.flange).tolist()
