"""The methods in a few words, for the pages. `eval` and `train` read this too, so it needs no page's library."""

METHODS = {
    "filter": ("Bayesian filter", "The policy is told the centre of mass that a filter infers from every push so far."),
    "probe": ("explores first", "It first pushes only to find the centre of mass, and then heads for the goal."),
    "fused": ("prior + adaptation", "The policy is told a weighted mean of the prior and a learned estimate."),
    "rma": ("learned adaptation", "The policy is told the centre of mass that networks infer from the recent motion."),
    "vlm": ("prior only", "The policy is told the first guess (the prior) of the centre of mass, and learns nothing."),
    "dr": ("domain randomisation", "A baseline policy that is told nothing of the centre of mass."),
    "privileged": ("told the truth", "The policy is told the true centre of mass, which only a simulator knows."),
    "mpc": ("model-predictive", "No trained policy: it plans pushes with a physics model and the filter's belief."),
}
"""For each built-in method that can push any object: a short title, and a sentence that explains it."""


def method_title(method: str) -> str:
    """A method's name, with a few words on what it is if it is a built-in one."""
    return f"{method} ({METHODS[method][0]})" if method in METHODS else method
