"""The adaptation ensemble (the students): small networks that estimate the CoM and its variance from recent pushes.

Each control step gives two linear equations in four unknowns: the CoM's x and y, the spread of the support, and the
pusher's friction (see `task.transitions`). A student's encoder corrects the equations and weights them. Their normal
equations are summed over a window of steps and solved by least squares, and the student's head corrects the solution
and gives a variance. The ensemble's estimate is the mean and the variance of the mixture of the students' Gaussians.
"""

import itertools

import torch
from torch import Tensor, nn

from phys2real.task.transitions import EQUATIONS, UNKNOWNS

MIN_VARIANCE = 4e-4
"""The floor on a student's variance, in the networks' units. It corresponds to a standard deviation of about 1 mm."""
_TERMS = UNKNOWNS + 1
_FREE_EVIDENCE = 6
EVIDENCE_SIZE = _TERMS**2 + _FREE_EVIDENCE


class StackedMLP(nn.Module):
    """Independent MLPs, evaluated as one batched product from (members, inputs, batch) to (members, outputs, batch)."""

    def __init__(self, members: int, sizes: list[int]) -> None:
        super().__init__()
        shapes = list(itertools.pairwise(sizes))
        self.weights = nn.ParameterList(torch.randn(members, out, fan_in) / fan_in**0.5 for fan_in, out in shapes)
        self.biases = nn.ParameterList(torch.zeros(members, out, 1) for _, out in shapes)
        self.weights[-1].data *= 0.1

    def forward(self, values: Tensor) -> Tensor:
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(bias, weight, nn.functional.silu(values) if layer else values)
        return values


def solve_least_squares(products: Tensor, precision: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Solve n regularised least-squares problems `A x = b` in k unknowns, for each of m members.

    This is the sweep operator. It is written out because ONNX has no linear solver.

    Args:
        products: The matrices `[A b]ᵀ[A b]` (m, k + 1, k + 1, n).
        precision: The precisions (m, k, 1) of a Gaussian prior with zero mean.

    Returns:
        The solutions (m, k, n), their covariances (m, k, k, n) and the squared residuals (m, n).
    """
    unknowns = products.shape[1] - 1
    identity = torch.eye(unknowns + 1, device=products.device)[..., None]
    matrix = products + identity * torch.cat([precision, torch.zeros_like(precision[:, :1])], dim=1)[:, None]
    for index in range(unknowns):
        others = 1.0 - identity[index]
        column = matrix[:, index]
        pivot = torch.maximum(column[:, index], precision[:, index])  # rounding in float32 can break this bound
        column = column * others - identity[index]
        matrix = matrix * (others * others[:, None]) - column[:, None] * (column / pivot[:, None])[:, :, None]
    return matrix[:, -1, :-1], -matrix[:, :-1, :-1], matrix[:, -1, -1]


class AdaptationEnsemble(nn.Module):
    """All the students, evaluated together.

    A step's *evidence* is its contribution to the normal equations, plus a few learned features. Evidence adds up over
    steps. It runs along dimension 1, so that each component is contiguous in memory. CoMs are in the frame and the unit
    that `task.transitions.to_object_belief` describes.
    """

    def __init__(self, students: int, transition_size: int) -> None:
        super().__init__()
        self.students = students
        self.encoder = StackedMLP(students, [transition_size, 32, 32, EQUATIONS * (_TERMS + 1) + _FREE_EVIDENCE])
        self.head = StackedMLP(students, [2 * UNKNOWNS + 2 + _FREE_EVIDENCE, 32, 32, 4])
        # The learned prior on the unknowns, and the base weight of each of the two equations.
        self.prior_mean = nn.Parameter(torch.tensor([0.0, 0.0, 4.0, 1.0]).repeat(students, 1)[..., None])
        self.prior_log_precision = nn.Parameter(torch.tensor([1.0, 0.0, -2.0, 1.0]).repeat(students, 1)[..., None])
        self.base_trust = nn.Parameter(torch.tensor([0.0, -2.0]).repeat(students, 1)[..., None, None])

    def evidence(self, transitions: Tensor) -> Tensor:
        """The evidence (students, k, ...) in transitions (students or 1, ..., features). A row of zeros gives none."""
        features = transitions.flatten(1, -2).transpose(1, 2).contiguous()
        correction, trust, free = self.encoder(features.expand(self.students, -1, -1)).split(
            [EQUATIONS * _TERMS, EQUATIONS, _FREE_EVIDENCE], dim=1
        )
        motion = features[:, :_TERMS].abs().sum(dim=1, keepdim=True)
        equations = features[:, : EQUATIONS * _TERMS] + 0.1 * motion * correction
        left, right = equations.reshape(self.students, EQUATIONS, _TERMS, -1).split([UNKNOWNS, 1], dim=2)
        right = right - (left * self.prior_mean[:, None]).sum(dim=2, keepdim=True)
        weight = 10.0 * (trust[:, :, None] + self.base_trust).sigmoid()
        first, second = (torch.cat([left, right], dim=2) * weight).unbind(dim=1)
        products = first[:, None] * first[:, :, None] + second[:, None] * second[:, :, None]
        evidence = torch.cat([products.flatten(1, 2), free * motion.tanh()], dim=1)
        return evidence.reshape(self.students, EVIDENCE_SIZE, *transitions.shape[1:-1])

    def estimate(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The ensemble's mean and variance, each (n, 2), from windows of transitions (n, steps, features)."""
        return pool(*self.predict(self.evidence(windows[None]).sum(dim=-1)))

    def predict(self, total_evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Each student's mean and variance (students, n, 2), from a window's summed evidence (students, k, n)."""
        products, free = total_evidence.split([_TERMS**2, _FREE_EVIDENCE], dim=1)
        solution, covariance, misfit = solve_least_squares(
            products.reshape(self.students, _TERMS, _TERMS, -1), self.prior_log_precision.exp()
        )
        log_variance = covariance.flatten(1, 2)[:, :: UNKNOWNS + 1].clamp(min=1e-8).log()
        correlation = covariance[:, 0, 1] * torch.exp(-(log_variance[:, 0] + log_variance[:, 1]) / 2)
        others = torch.stack([correlation, (1.0 + misfit.clamp(min=0.0)).log()], dim=1)
        shift, widening = self.head(torch.cat([solution, log_variance / 2 + 1, others, free], dim=1)).split(2, dim=1)
        variance = MIN_VARIANCE + (log_variance[:, :2] + widening).clamp(max=4.0).exp()
        return (self.prior_mean[:, :2] + solution[:, :2] + shift).transpose(1, 2), variance.transpose(1, 2)


def pool(means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of an equal mixture of Gaussians, which run along dimension 0."""
    mean = means.mean(dim=0)
    return mean, (means - mean).square().mean(dim=0) + variances.mean(dim=0)
