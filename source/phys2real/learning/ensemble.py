"""The students: small networks that each estimate the CoM, with a variance, from a window of recent steps."""

import itertools

import torch
from torch import Tensor, nn

MIN_VARIANCE = 4e-4
"""(1 mm)², in the networks' units."""


class StackedMLP(nn.Module):
    """Independent ReLU networks evaluated as one batched product: (members, batch, in) to (members, batch, out)."""

    def __init__(self, members: int, sizes: list[int]) -> None:
        super().__init__()
        shapes = list(itertools.pairwise(sizes))
        self.weights = nn.ParameterList(torch.randn(members, fan_in, out) / fan_in**0.5 for fan_in, out in shapes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, out) for _, out in shapes)

    def forward(self, values: Tensor) -> Tensor:
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(bias, values.relu() if layer else values, weight)
        return values


class Ensemble(nn.Module):
    """Each student turns every step into evidence, adds the evidence over the window, and reads the CoM off the sum.

    Pushes are independent experiments on the same object, so their order does not matter, and sharing one encoder
    between the steps needs far less data than a network over the whole window. CoMs are in units of `COM_SCALE`.
    """

    def __init__(self, students: int, transition_size: int) -> None:
        super().__init__()
        self.students, self.evidence_size = students, 32
        self.encoder = StackedMLP(students, [transition_size, 64, self.evidence_size])
        self.head = StackedMLP(students, [self.evidence_size, 64, 32, 4])

    def evidence(self, transitions: Tensor) -> Tensor:
        """(students, ..., evidence) from transitions (students or 1, ..., features). All zeros give none."""
        rows = transitions.flatten(1, -2).expand(self.students, -1, -1)
        happened = rows.abs().sum(dim=-1, keepdim=True) > 0
        return (self.encoder(rows).relu() * happened).reshape(self.students, *transitions.shape[1:-1], -1)

    def predict(self, total_evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Each student's mean and variance (students, n, 2) from evidence (students, n, evidence) over a window."""
        output = self.head(torch.log1p(total_evidence))
        return output[..., :2], MIN_VARIANCE + torch.exp(output[..., 2:].clamp(max=3.0) - 1.0)


def pool(means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the students' means; and the variance of their means plus the mean of their variances."""
    mean = means.mean(dim=0)
    return mean, (means - mean).square().mean(dim=0) + variances.mean(dim=0)
