"""Steps of gradient descent on one network, each of which is replayed from a recording."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from phys2real.learning.muon import Muon
from phys2real.sim.cuda_graphs.recorded import Recorded

type Loss = Callable[..., Tensor]
"""From the tensors that choose a mini-batch to its loss, which may be followed by other figures of it: (figures,)."""


class Descent:
    """A step finds the loss's gradient, averages it over the ranks, clips it, and lets Muon follow it.

    The averaging stays outside the two recordings, so that no graph holds a call of NCCL.
    """

    def __init__(
        self, name: str, model: nn.Module, optimizer: Muon, loss: Loss, max_grad_norm: float, ranks: int
    ) -> None:
        """`name`, such as "the actor", is for messages."""
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = optimizer
        self._loss = loss
        self._max_grad_norm = max_grad_norm
        self._ranks = ranks
        sizes = [parameter.numel() for parameter in self._parameters]
        self._gradient = self._parameters[0].new_zeros(sum(sizes))
        for parameter, part in zip(self._parameters, self._gradient.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        self._find_gradient = Recorded(self._differentiate, f"the gradient of {name}", self._gradient.device)
        self._follow_gradient = Recorded(self._clip_and_step, f"the optimiser of {name}", self._gradient.device)

    def step(self, learning_rate: float, *batch: Tensor) -> Tensor:
        """Take one step, and return what the loss gave."""
        self._optimizer.rate.fill_(learning_rate)
        figures = self._find_gradient(*batch)
        if self._ranks > 1:
            torch.distributed.all_reduce(self._gradient)
            self._gradient /= self._ranks
        self._follow_gradient()
        return figures

    def _differentiate(self, *batch: Tensor) -> Tensor:
        figures = self._loss(*batch)
        gradients: Sequence[Tensor] = torch.autograd.grad(figures.flatten()[0], self._parameters)
        torch.cat([gradient.flatten() for gradient in gradients], out=self._gradient)
        return figures.detach()

    def _clip_and_step(self) -> None:
        self._gradient.mul_((self._max_grad_norm / (self._gradient.norm() + 1e-6)).clamp(max=1.0))
        self._optimizer.step()
