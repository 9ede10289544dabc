"""Everything that differs from one episode to the next."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from phys2real.sim.feet import Mechanics


@dataclass
class Conditions:
    """One row for each episode. The fields that `Randomisation` has ranges for mean what they do there."""

    start: Tensor
    """(n, 3): the object's first pose, in the robot's base frame."""
    goal: Tensor
    """(n, 3): its goal pose."""
    rod_start: Tensor
    """(n, 2): the rod's first position."""
    com: Tensor
    """(n, 2): the centre of mass (CoM), in the object's frame."""
    com_error: Tensor
    """(n, 2): standard normal. Phase 1.5 scales it and adds it to the CoM that the policy is told."""
    mass: Tensor
    table_friction: Tensor
    rod_friction: Tensor
    support_radius: Tensor
    position_noise: Tensor
    yaw_noise: Tensor
    pose_latency: Tensor
    command_latency: Tensor
    tracking_lag: Tensor
    offset: Tensor
    """(n, 5): the tracker's calibration offset."""
    feet: Tensor
    """(n, FEET, 4): what the object stands on in the planar engine, as `dynamics.feet` describes it."""
    rod_creep: Tensor
    """(n,): as in `Mechanics`. It is for the planar engine alone, too."""

    @property
    def mechanics(self) -> Mechanics:
        return Mechanics(self.com, self.support_radius, self.feet, self.rod_friction, self.rod_creep)

    def rows(self, ids: Tensor | slice) -> "Conditions":
        """These rows: a view of a slice, and a copy of indices."""
        return Conditions(*(values[ids] for values in vars(self).values()))

    def to(self, device: torch.device | str) -> "Conditions":
        return Conditions(*(values.to(device) for values in vars(self).values()))

    def take(self, chosen: Tensor, fields: Mapping[str, Tensor]) -> None:
        """Overwrite, in place, the rows in which the mask `chosen` (n,) is true with those of these fields."""
        masks = chosen, chosen[:, None], chosen[:, None, None]
        for name, new_values in fields.items():
            values = getattr(self, name)
            torch.where(masks[values.ndim - 1], new_values, values, out=values)
