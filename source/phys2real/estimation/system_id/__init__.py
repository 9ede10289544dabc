"""System identification from push logs: finding the sim-to-real gap (`diagnose`), and fitting a digital twin (`fit`).

`analysis.analyse` measures one thing after another, each after those that would bias it:

1. `tracking`: the tracker's dropouts, jumps and noise.
2. `alignment`: its latency and extrinsic calibration, from contact geometry alone.
3. `servo`: the arm's delay, lag and speed limit.
4. `contact`: the centre of mass and the contact parameters, by the filter.

`checks` compares the results with the run's domain randomisation, and `diagnosis` names the likeliest cause. `fitting`
turns the same results into a `twin`, and cross-validates it with `replay`.
"""
