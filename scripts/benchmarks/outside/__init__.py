"""The run `any` on other people's benchmarks, unmodified and by their own rules. Nothing is trained or tuned in them.

Each benchmark runs in its own virtual environment, behind a small server. The controller is given the state and the
object's outline, and no centre of mass.
"""
