"""What older runs left unsaid. These values describe stored files, so they never follow today's defaults."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_1_TASK: dict[str, Any] = {
    "frame": "object",
    "pusher": {"radius": 0.01, "length": 0.12},
    "near_start_share": 0.2,
    "observations": ["object_frame"],
    "rewards": {
        "progress": 1.0,
        "success": 0.25,
        "nearness": 0.375,
        "rod_distance": -1.25,
        "object_crowding": -2.5,
        "rod_crowding": -12.5,
    },
}
FORMAT_1_RANGES = {"feet_share": 0.0}
FORMAT_1_NETWORK = {"hidden_layers": (128, 128), "activation": "relu"}
FORMAT_1_SIDE_FEATURE = 13
"""The feature by whose sign its networks reflect the scene: the x of `rod_position`."""


def run_info_from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """`run.json`, with the task and the network spelt out. What is damaged is left for validation to name."""
    settings = content.get("settings")
    phases = content.get("phases")
    if not (isinstance(settings, dict) and isinstance(phases, list) and all(isinstance(p, dict) for p in phases)):
        return content
    if isinstance(ranges := settings.get("randomisation"), dict):
        settings = settings | {"randomisation": FORMAT_1_RANGES | ranges}
    return content | {
        "settings": FORMAT_1_TASK | settings,
        "phases": [{"network": FORMAT_1_NETWORK} | phase for phase in phases],
    }


def graph_holds_outline(graph: bytes, outline: Sequence[tuple[float, float]]) -> bool:
    """Whether an ONNX graph of format 1 was made for this outline, whose corners it holds as float32 constants."""
    return all(coordinate.tobytes() in graph for coordinate in np.unique(np.array(outline, np.float32)) if coordinate)


def graphs_of_parent(listed: dict[str, str], folder: Path) -> dict[str, str]:
    """The checksums of the graphs in a run's `parent/`. An older one lists all of the parent's, but holds `policy`."""
    return {name: digest for name, digest in listed.items() if name == "policy" or (folder / f"{name}.onnx").exists()}


def network_from_format_1(state: dict[str, Any], prefix: str) -> None:
    """Update the state dict of a `MirrorMLP` in place, if it is of format 1.

    Those networks reflect the scene by the sign of one feature, where later ones use a weighted sum. Isaac Lab's
    commands load checkpoints themselves, so the network calls this while it loads.
    """
    flips = state.get(f"{prefix}input_flips")
    if flips is not None and f"{prefix}side_weights" not in state:
        side_weights = flips.new_zeros(len(flips) - 1)
        side_weights[int(state.pop(f"{prefix}side_feature", FORMAT_1_SIDE_FEATURE))] = 1.0
        state[f"{prefix}side_weights"] = side_weights


_FORMAT_1_GROUPS = {
    "policy": [
        f"phys2real.task.observations:{name}"
        for name in """turn_to_goal rod_gap reaches rod_bearing rod_at_edge object_room goal_distance rod_position
        contact_normal goal_far goal_near base_direction unfinished_move push_effect turn_size""".split()  # noqa: SIM905
    ],
    "com": ["phys2real.task.observations:com"],
    "true_com": ["phys2real.task.observations:true_com"],
    "privileged": [f"phys2real.task.observations:true_{name}" for name in ("contact", "response", "error")],
    "transition": ["phys2real.task.transitions:transition"],
}
_FORMAT_1_REWARDS = {
    "progress": ["progress"],
    "at_goal": ["success", "nearness"],
    "stay_close": ["rod_distance"],
    "keep_room": ["object_crowding", "rod_crowding"],
}


def isaac_lab_config_from_format_1(env: dict[str, Any]) -> dict[str, Any]:
    """The `env.yaml` of an Isaac Lab log, with its task and its terms spelt out. A later one is not changed by this.

    In format 1, one term stood for a whole observation group, and each reward for one or two of today's.
    """

    def terms_of(name: str, cfg: Any) -> dict[str, Any]:
        function = cfg.get("func") if isinstance(cfg, dict) else None
        if function == "phys2real_tasks.terms:observation":
            paths = _FORMAT_1_GROUPS[cfg["params"]["group"]]
            return {f"{name}.{path.partition(':')[2]}": cfg | {"func": path, "params": {}} for path in paths}
        if function == "phys2real_tasks.terms:reward":
            return {
                term: {
                    "func": f"phys2real.task.rewards:{term}",
                    "weight": cfg["weight"] * FORMAT_1_TASK["rewards"][term],
                }
                for term in _FORMAT_1_REWARDS[cfg["params"]["name"]]
            }
        return {name: cfg}

    def spelt_out(section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return {new: term for name, cfg in section.items() for new, term in terms_of(name, cfg).items()}

    return env | {
        "task": FORMAT_1_TASK | env["task"],
        "observations": {group: spelt_out(terms) for group, terms in env["observations"].items()},
        "rewards": spelt_out(env["rewards"]),
    }
