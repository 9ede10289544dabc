"""Running a trained policy: `Controller`, the methods that it can run, and route planning. Nothing here imports torch.

`controller` is the interface for one robot, and `batch` runs a method in many environments at once. `method` declares
what a method consists of, and `registry` finds one by name.
"""
