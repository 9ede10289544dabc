"""Adding up episodes on the device, and reading all of an iteration's figures from it at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from phys2real.sim.cuda_graphs.recorded import Recorded
from phys2real.sim.cuda_graphs.trace import tensors_in

RETURN = "return"
LENGTH = "length"
"""The tags of an episode's sum of rewards and of its count of steps."""


class Totals(NamedTuple):
    """Sums over some steps, each ()."""

    rewards: Tensor
    episodes: Tensor
    """How many ended."""
    at_endings: dict[str, Tensor]
    """For each tag, the sum over those episodes."""

    def means(self) -> dict[str, float]:
        """For each tag, the mean over the episodes that ended. It is empty if none did."""
        return {tag: float(total / self.episodes) for tag, total in self.at_endings.items() if self.episodes > 0}


class EpisodeTally:
    def __init__(self, num_envs: int, device: str) -> None:
        self._returns = torch.zeros(num_envs, device=device)
        self._lengths = torch.zeros(num_envs, device=device)
        self._counts_endings = torch.ones((), dtype=torch.bool, device=device)
        self._totals = Totals(self._returns.new_zeros(()), self._returns.new_zeros(()), {})
        self._steps_to_skip = 0
        self._add = Recorded(self._add_on_device, "the tally of episodes", device)

    @property
    def is_skipping(self) -> bool:
        return self._steps_to_skip > 0

    def skip(self, steps: int) -> None:
        """Leave out the episodes that end within so many steps."""
        self._steps_to_skip = steps
        self._counts_endings.fill_(not self.is_skipping)

    def add_step(self, rewards: Tensor, dones: Tensor, standing: dict[str, Tensor]) -> None:
        """Each tensor is (n,). `standing` holds figures of the episodes that `dones` says have ended."""
        self._add(rewards, dones, standing)
        if self.is_skipping:
            self.skip(self._steps_to_skip - 1)

    def take_totals(self) -> Totals:
        """The totals since the last call, still on the device."""
        taken = tree_map_only(Tensor, Tensor.clone, self._totals)
        with torch.inference_mode():
            torch._foreach_zero_(tensors_in(self._totals))
        return taken

    def _add_on_device(self, rewards: Tensor, dones: Tensor, standing: dict[str, Tensor]) -> None:
        self._returns.add_(rewards)
        self._lengths.add_(1.0)
        has_ended = dones.bool()
        is_counted = has_ended & self._counts_endings
        totals = self._totals
        totals.rewards.add_(rewards.sum())
        totals.episodes.add_(is_counted.sum())
        for tag, values in (standing | {RETURN: self._returns, LENGTH: self._lengths}).items():
            if tag not in totals.at_endings:
                totals.at_endings[tag] = values.new_zeros(())
            totals.at_endings[tag].add_(torch.where(is_counted, values, 0.0).sum())
        self._returns.masked_fill_(has_ended, 0.0)
        self._lengths.masked_fill_(has_ended, 0.0)


def copy_to_host(values: Any) -> Any:
    """Nested values with a copy on the CPU of each tensor, through float32. It waits for the device only once."""
    tensors = tensors_in(values)
    flat = torch.cat([tensor.detach().flatten().to(tensors[0].device, torch.float32) for tensor in tensors]).cpu()
    parts = iter(flat.split([tensor.numel() for tensor in tensors]))
    return tree_map_only(Tensor, lambda tensor: next(parts).view(tensor.shape).to(tensor.dtype, copy=True), values)
