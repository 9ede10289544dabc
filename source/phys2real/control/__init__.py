"""Methods, each a policy and an estimator: their registry, the built-in ones, and `Controller`."""
