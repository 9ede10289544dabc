"""The interval that goes with every rate."""

from scipy import stats


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval."""
    low, high = stats.binomtest(successes, trials).proportion_ci(0.95, method="wilson")
    return float(low), float(high)
