"""Muon (Jordan et al., 2024) for the weight matrices, and Adam for everything else.

`torch.optim.Muon` takes no stack of matrices, as the students have, and always multiplies in bfloat16, which many
processors only emulate.

Steps of gradient descent on one network, each of which is replayed from a recording.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from phys2real.sim.cuda_graphs import Graphed

MOMENTUM = 0.9
UPDATE_SIZE = 0.3
"""The root mean square of a matrix's step, in learning rates. It is about Adam's, so one rate serves both."""
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


def orthogonalise(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrices (..., rows, columns), with their singular values brought to between 0.6 and 1.2."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT, dtype).mT
    product = torch.addmm if matrices.ndim == 2 else torch.baddbmm
    result = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)).to(dtype)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(5):
        gram = result @ result.mT
        result = product(result, product(gram, gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result


class Muon(torch.optim.Adam):
    """Its learning rate is the tensor `rate`, and its step never waits for the device, so that it can be recorded."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], matrices: Iterable[Tensor], dtype: torch.dtype = torch.float32
    ) -> None:
        """`matrices` are those of the `parameters` whose steps are orthogonalised, in `dtype`."""
        self._momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
        self._dtype = dtype
        others = [parameter for parameter in parameters if parameter not in self._momenta]
        self.rate = others[0].new_full((), 1e-3)
        super().__init__(others, self.rate, (MOMENTUM, 0.99), fused=True, capturable=self.rate.is_cuda)
        self._warned_capturable_if_run_uncaptured = True  # the first steps are eager on purpose

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for matrix, momentum in self._momenta.items():
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            ahead = matrix.grad.lerp(momentum, MOMENTUM)  # Nesterov's look-ahead
            size = UPDATE_SIZE * max(matrix.shape[-2:]) ** 0.5
            matrix.addcmul_(orthogonalise(ahead, self._dtype), self.rate, value=-size)
        super().step()


def decayed(first: float, last: float, progress: float) -> float:
    """The learning rate on a straight line from a `progress` of 0 to one of 1, where it stays."""
    return first + (last - first) * min(progress, 1.0)


type Loss = Callable[..., Tensor]
"""From the tensors that choose a mini-batch to its loss, which may be followed by other figures of it: (figures,)."""


class GradientDescent:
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
        self._find_gradient = Graphed(self._differentiate, f"the gradient of {name}", self._gradient.device)
        self._follow_gradient = Graphed(self._clip_and_step, f"the optimiser of {name}", self._gradient.device)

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
