"""The Muon optimiser (Jordan et al., 2024), and the gradient step that PPO and the ensemble share.

Muon orthogonalises the update of each hidden weight matrix, and leaves all other parameters to Adam. Here it needs
fewer environment steps than Adam alone. `torch.optim.Muon` cannot be used: it does not take the stacked matrices of the
ensemble, and it always multiplies in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from phys2real.sim.cuda_graphs import Graphed

MOMENTUM = 0.9
UPDATE_SIZE = 0.3
"""The RMS of a matrix's update, divided by the learning rate. It is close to Adam's, so one rate serves both."""
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


def orthogonalise(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of matrices (..., rows, columns) to between 0.6 and 1.2, by Newton-Schulz."""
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
    """Muon and Adam in one optimiser. The learning rate is the tensor `rate`, so that a graph can hold its step."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], matrices: Iterable[Tensor], dtype: torch.dtype = torch.float32
    ) -> None:
        """Set up the optimiser's state.

        Args:
            parameters: All the parameters to train.
            matrices: Those of them that Muon updates. Adam updates the others.
            dtype: The precision of the orthogonalisation.
        """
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
    """A learning rate that decays linearly.

    Args:
        first: The rate at the start.
        last: The rate at the end, where it stays.
        progress: 0 at the start and 1 at the end.
    """
    return first + (last - first) * min(progress, 1.0)


type Loss = Callable[..., Tensor]
"""Maps the tensors that select a mini-batch to its loss, or to a vector of the loss and then other metrics."""


class GradientDescent:
    """Gradient steps on a network: differentiate, average over the ranks, clip, and update with Muon.

    The differentiation and the update are each captured as a graph. The averaging runs between them, so that no graph
    holds a call to NCCL.
    """

    def __init__(
        self, name: str, model: nn.Module, optimizer: Muon, loss: Loss, max_grad_norm: float, ranks: int
    ) -> None:
        """Give the model's gradients one flat buffer.

        Args:
            name: What messages call the network, such as "the actor".
            model: The network.
            optimizer: The optimiser of its parameters.
            loss: Computes the loss of a mini-batch.
            max_grad_norm: The norm to which the gradient is clipped.
            ranks: The number of processes whose gradients are averaged.
        """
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
        """Take one step on the mini-batch that the tensors `batch` select, and return the output of the loss."""
        self._optimizer.rate.fill_(learning_rate)
        metrics = self._find_gradient(*batch)
        if self._ranks > 1:
            torch.distributed.all_reduce(self._gradient)
            self._gradient /= self._ranks
        self._follow_gradient()
        return metrics

    def _differentiate(self, *batch: Tensor) -> Tensor:
        metrics = self._loss(*batch)
        gradients: Sequence[Tensor] = torch.autograd.grad(metrics.flatten()[0], self._parameters)
        torch.cat([gradient.flatten() for gradient in gradients], out=self._gradient)
        return metrics.detach()

    def _clip_and_step(self) -> None:
        self._gradient.mul_((self._max_grad_norm / (self._gradient.norm() + 1e-6)).clamp(max=1.0))
        self._optimizer.step()
