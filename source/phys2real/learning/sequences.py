"""The students' latest rollouts, in buffers whose write position is on the device, so that storing can be recorded."""

from typing import NamedTuple

import torch
from torch import Tensor

REPLAYED_ROLLOUTS = 8


class Sequences(NamedTuple):
    """One table's part of a rollout in each row. The first two fields begin with the steps that led up to it."""

    transition: Tensor
    """(..., window - 1 + steps, features)"""
    episode: Tensor
    """(..., window - 1 + steps): how many episodes have ended since the rollout began."""
    true_com: Tensor
    """(..., steps, 2)"""


class SequenceBuffer:
    """A rollout goes: `begin`; then `store` and `end_step` for each step; then `finish`."""

    def __init__(self, history: Tensor, rollout_steps: int) -> None:
        """`history` (window, tables, features) gives the sizes and the device."""
        self.window, self.tables, features = history.shape
        self.rollout_steps = rollout_steps
        length = self.window - 1 + rollout_steps

        def zeros(rows: int) -> Sequences:
            shapes = (length, features), (length,), (rollout_steps, 2)
            return Sequences(*(history.new_zeros(rows, *shape) for shape in shapes))

        self._current = zeros(self.tables)
        self._kept = zeros(REPLAYED_ROLLOUTS * self.tables)
        self._rollouts = 0
        self._step = torch.zeros(1, dtype=torch.long, device=history.device)
        self._endings = history.new_zeros(self.tables)

    @property
    def count(self) -> int:
        """How many sequences there are to draw from."""
        return self.tables * min(self._rollouts, REPLAYED_ROLLOUTS)

    def rows(self, ids: Tensor) -> Sequences:
        """The sequences with these indices (...), each below `count`."""
        return Sequences(*(field.index_select(0, ids.flatten()).unflatten(0, ids.shape) for field in self._kept))

    def begin(self, history: Tensor) -> None:
        """`history` (window, tables, features) is the policy's."""
        self._current.transition[:, : self.window - 1] = history[1:].transpose(0, 1)
        self._step.zero_()
        self._endings.zero_()

    def store(self, transition: Tensor, true_com: Tensor) -> None:
        place = self._step + (self.window - 1)
        self._current.transition.index_copy_(1, place, transition[:, None])
        self._current.episode.index_copy_(1, place, self._endings[:, None])
        self._current.true_com.index_copy_(1, self._step, true_com[:, None])

    def end_step(self, dones: Tensor) -> None:
        self._endings.add_(dones)
        self._step.add_(1)

    def finish(self) -> None:
        """Keep the rollout, in place of the oldest."""
        first = self._rollouts % REPLAYED_ROLLOUTS * self.tables
        for kept, current in zip(self._kept, self._current, strict=True):
            kept[first : first + self.tables] = current
        self._rollouts += 1
