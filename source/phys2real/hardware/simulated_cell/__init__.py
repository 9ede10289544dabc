"""A simulated cell that speaks the Franka's real protocol on loopback, so that a rehearsal runs the real client.

It is franky-sim's FR3 in MuJoCo, with a table, the pusher, the objects, obstacles and a noisy tracker or depth camera.
It runs in a process of its own (`process`), which `client.SimulatedCell` starts and sets up. Simulated time passes only
when the arm's process asks, so the same seed gives the same logs on a busy computer too. A simulated second costs
1 to 2 CPU-seconds. libfranka's own UDP port, on the client's side, is open on every interface.
"""
