"""Running a run's ONNX graphs."""

from functools import lru_cache

import numpy as np
import onnxruntime

from phys2real.geometry.arrays import Array
from phys2real.runs.info import Graph
from phys2real.runs.run import Run
from phys2real.task.scene import Scene


@lru_cache(maxsize=12)
def open_session(graph: bytes, is_single: bool) -> onnxruntime.InferenceSession:
    """Sessions are shared, since a user's method may hold a controller for each of a thousand tables."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # idle worker threads spin, and take the core that the arm's loop needs
    options.log_severity_level = 3
    if is_single:
        options.add_free_dimension_override_by_name("n", 1)  # known shapes save a third of the time
        options.add_free_dimension_override_by_name("scenes", 1)
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class GraphRunner:
    """One of a run's graphs. Call `reset` before `run`."""

    def __init__(self, run: Run, name: Graph) -> None:
        self._graph = run.read_graph(name)

    def reset(self, scene: Scene, tables: int) -> None:
        """A graph of format 1 has no inputs for the scene, and keeps to the one that it was trained in."""
        self._session = open_session(self._graph, tables == 1)
        inputs = *self._session.get_inputs(), *self._session.get_overridable_initializers()
        names = [each.name for each in inputs if each.name in Scene._fields]
        self._scene = {name: np.ascontiguousarray(getattr(scene, name)) for name in names}

    def run(self, rows: slice = slice(None), **inputs: Array) -> list[Array]:
        """The graph's outputs for these rows of the inputs and of the scene."""
        scene = {name: values if len(values) == 1 else values[rows] for name, values in self._scene.items()}
        given = {name: values[rows].astype(np.float32) for name, values in inputs.items()}
        return self._session.run(None, scene | given)
