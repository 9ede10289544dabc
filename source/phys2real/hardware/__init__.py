"""Pushing with a real arm, or with a simulated one that speaks the same protocol. Nothing here imports torch.

A deployment runs in two processes, so that a slow or crashed policy can never keep the arm from stopping:

    the policy's process                           the arm's process
    robot.Robot, session.TrialSession              arm_process.serve
    arm_client.ArmClient  <-- messages (pipe) -->  arm_server.ArmServer: the driver (franka/) and the tracker
    the Controller                                 preflight, then trial.TrialRunner: the 200 Hz safety loop

The policy only suggests targets. `safety` limits them. `monitors`, `neighbours` and `guards` end a trial when something
is wrong, `watchdog` does when the driver fails, and `phys2real.core.stops` lists every reason for that.
`arm` is the protocol of a driver, and `conformance` tests one. `simulated_cell/` stands in for the arm and the tracker.

To follow `phys2real.connect`, read `connection_plan`, `robot`, `arrangement`, `session` and `trial`, in that order.
`phys2real deploy` adds `deployment_plan` and `deployment`. To follow `phys2real calibrate`, read `calibration`.
"""
