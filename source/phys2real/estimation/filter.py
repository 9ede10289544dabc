"""A Bayesian filter over the centre of mass (CoM), with the planar engine as its likelihood.

Its bank follows the pushes alone. The prior is multiplied in only when the belief is read, so it counts once, and the
pushes can be set against it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from phys2real.core.belief import Belief
from phys2real.core.episode import Episode
from phys2real.estimation.bank import Bank, Effort
from phys2real.estimation.hypotheses import COM, Hypotheses, Model
from phys2real.estimation.linearisation import ROUGHNESS
from phys2real.estimation.posterior import PRIOR_IS_RIGHT, Mixture, Posterior
from phys2real.estimation.pushes import Pushes
from phys2real.estimation.weighing import Weighing, weigh
from phys2real.sim.feet import Mechanics

WHILE_PUSHING = Effort(members=16, kept=40, revisited=5, rounds=1)
FROM_LOGS = Effort(members=24, kept=96, revisited=96, rounds=3)
LEAST_BIAS = 0.02
"""The error in the CoM that no number of pushes averages out, in radii of gyration."""
ROUGH_BIAS = 0.8
"""A further such error, as a multiple of that radius and of the share by which the model misses a push."""
LEAST_SIGMA = 0.025
"""The floor of sigma, in radii of gyration. The bias recurs in every trial, so a handed-on belief must allow for it."""
_MOST_AT_ONCE = 64


class Filter:
    """The belief about the CoM on one table."""

    rough_bias = ROUGH_BIAS
    """The filter's benchmark varies this, to fit it with each file of real pushes left out."""

    def __init__(self, model: Model, prior: Belief, effort: Effort = WHILE_PUSHING) -> None:
        self.bank = Bank(model, effort)
        self.prior = prior
        self.belief = prior
        self.doubt = 1 - PRIOR_IS_RIGHT
        """The probability that the prior is wrong. Above `CONTRADICTION`, the pushes are said to contradict it."""
        self.pushes = 0
        """How many pushes were taken in."""
        self._total_slack = 0.0

    @property
    def next_batch(self) -> int:
        """How many pushes `update` should be given at most. A wide belief cannot take many: they would mislead it."""
        return min(max(self.pushes // 2, 1), _MOST_AT_ONCE)

    def update(self, pushes: Pushes) -> None:
        """Take in informative pushes, and read the belief."""
        self.bank.take_in(pushes)
        self.pushes += len(pushes)
        self._total_slack += float(pushes.slack.sum())
        self.read()

    def read(self) -> None:
        """Bring `belief` and `doubt` up to date."""
        mean, sigma, self.doubt = self.posterior().summary()
        least = np.minimum(self.prior.sigma, LEAST_SIGMA * self.bank.model.obj.gyration_radius)
        self.belief = Belief(mean.tolist(), np.maximum(sigma, least).tolist())

    def posterior(self) -> Posterior:
        """The distribution of the CoM, given the pushes and the prior."""
        bank = self.bank
        model = bank.model
        roughness = bank.variances[:, ROUGHNESS].sum(axis=1)
        slack = self._total_slack / max(self.pushes, 1)
        squared_bias = model.obj.gyration_radius**2 * (LEAST_BIAS**2 + self.rough_bias**2 * roughness) + slack**2
        covariances = model.com_scale @ bank.guesses.covariance[:, COM, COM] @ model.com_scale.T
        learned = Mixture(
            log_weights=np.log(bank.weights + 1e-300),
            means=model.middle + bank.guesses.mean[:, COM] @ model.com_scale.T,
            covariances=covariances + squared_bias[:, None, None] * np.eye(2),
        )
        return Posterior.of(model, learned, self.prior)

    def likeliest(self) -> Hypotheses:
        """The one row that explains the pushes best."""
        best = [self.bank.weights.argmax()]
        mean, _, stances = self.bank.guesses
        return self.bank.model.hypotheses(mean[best], stances[best])

    def weigh(self, episodes: Sequence[Episode]) -> Weighing | None:
        """What the force in these episodes says, if their poses are as late as those that the filter took in."""
        likeliest = self.likeliest()
        return weigh(episodes, self.bank.model, likeliest.mechanics, likeliest.latency.item())

    def draws(self, count: int) -> Mechanics:
        """An even number of rows of mechanics, drawn from what the pushes say. They are the same at every call."""
        mean, covariance, stances = self.bank.guesses
        quantiles = (np.arange(count // 2) + 0.5) / (count // 2)
        members = np.searchsorted(self.bank.weights.cumsum(), quantiles).repeat(2)
        normal = np.random.default_rng(0).normal(size=(count // 2, 1, mean.shape[1]))
        opposites = np.hstack([normal, -normal]).reshape(count, -1)
        vectors = mean[members] + np.matvec(np.linalg.cholesky(covariance)[members], opposites)
        return self.bank.model.hypotheses(vectors, stances[members]).mechanics

    def contact_parameters(self) -> dict[str, tuple[float, float]]:
        """The median and the sigma of the planar engine's `support_radius` [m], `rod_friction` and `rod_creep`."""
        mechanics = self.draws(512)
        found = {}
        for name in ("support_radius", "rod_friction", "rod_creep"):
            logs = np.log(getattr(mechanics, name))
            median = float(np.exp(logs.mean()))
            found[name] = median, median * float(logs.std())
        return found


def filtered(model: Model, prior: Belief, pushes: Pushes, show: Callable[[int], None] = lambda done: None) -> Filter:
    """The filter after all these informative pushes. `show` is told how many are done."""
    found = Filter(model, prior, FROM_LOGS)
    while found.pushes < len(pushes):
        found.update(pushes.rows(slice(found.pushes, found.pushes + found.next_batch)))
        show(found.pushes)
    return found
