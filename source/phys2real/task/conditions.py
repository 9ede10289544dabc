"""Everything that differs from one episode to the next."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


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

    def rows(self, ids: Tensor | slice) -> "Conditions":
        """These rows: a view of a slice, and a copy of indices."""
        return Conditions(*(values[ids] for values in vars(self).values()))

    def to(self, device: torch.device | str) -> "Conditions":
        return Conditions(*(values.to(device) for values in vars(self).values()))

    def take(self, chosen: Tensor, fields: Mapping[str, Tensor]) -> None:
        """Overwrite, in place, the rows in which the mask `chosen` (n,) is true with those of these fields."""
        chosen_vectors = chosen[:, None]
        for name, new_values in fields.items():
            values = getattr(self, name)
            torch.where(chosen if values.ndim == 1 else chosen_vectors, new_values, values, out=values)
