"""The planar task as a Gymnasium vector environment, and as a single environment, which is a vector of one.

Both step the training environment `PlanarEnv`, so they have its domain randomisation, sensor model and servo model.
"""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from phys2real.core.errors import InputError
from phys2real.core.plugins import search_current_folder
from phys2real.core.processes import start_warp_quietly
from phys2real.core.top_view import TopView
from phys2real.geometry.arrays import Array
from phys2real.objects.contact_outline import as_met_by
from phys2real.objects.model import find_object, load_object
from phys2real.sim.environment import PlanarEnv, PushTask, goal_metrics
from phys2real.task.action import ACTION_SIZE
from phys2real.task.file import TaskFile, read_task
from phys2real.task.settings import TaskSettings

type Image = NDArray[np.uint8]

IMAGE_SIZE = (640, 384)
"""The width and height of a rendered picture [px]."""
OBSERVATION_BOUND = 100.0
"""Features are scaled to about one. They are cut to this, so that the observation space has bounds."""
INFO_KEYS = {
    "Episode/success": "is_success",
    "Episode/position_error": "position_error",
    "Episode/yaw_error": "yaw_error",
}


class PushVectorEnv(VectorEnv):
    """Many pushing environments, stepped at once on the CPU.

    An observation is the policy's features, followed by the centre of mass if it is told. An action is the pusher's
    next move in the object's frame, as a fraction of the longest step. Episodes never terminate. They are all truncated
    at the same step, and the next step resets them.

    Args:
        num_envs: The number of environments.
        object: An object's folder, or the name of a built-in object.
        task: A task file. By default, the task is the paper's.
        tell_com: Whether the observation includes the centre of mass. The baseline `dr` is trained without it.
        com_noise: The standard deviation of the error in that centre of mass [m]. The error is fixed for an episode.
        max_episode_steps: The length of an episode, in control steps. By default, it is the task's.
        render_mode: "rgb_array" for pictures from above, or None.
    """

    metadata: dict[str, Any] = {  # noqa: RUF012
        "render_modes": ["rgb_array"],
        "render_fps": TaskSettings().rate,
        "autoreset_mode": AutoresetMode.NEXT_STEP,
    }

    def __init__(
        self,
        num_envs: int = 1,
        object: str | Path = "tblock",
        task: str | Path | None = None,
        tell_com: bool = True,
        com_noise: float = 0.0,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise InputError(f"Unknown render_mode {render_mode!r}. Give 'rgb_array', or None.")
        if num_envs < 1:
            raise InputError(f"num_envs must be at least 1, not {num_envs}.")
        settings = TaskSettings()
        if task is not None:
            search_current_folder()
            settings = read_task(Path(task), TaskFile()).settings.as_trained
        start_warp_quietly()
        self._groups = ["policy", "com"] if tell_com else ["policy"]
        obj = as_met_by(load_object(object), find_object(object), settings.pusher)
        episodes = PushTask(obj, settings, num_envs, "cpu", com_noise=com_noise)
        self.engine = PlanarEnv(episodes, max_episode_steps or settings.episode_steps, self._groups)
        """The rsl-rl environment inside, whose `state` has every pose and parameter."""
        self.num_envs = num_envs
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": settings.rate}

        features = self._observe().shape[1]
        self.single_observation_space = Box(-OBSERVATION_BOUND, OBSERVATION_BOUND, (features,), np.float32)
        self.single_action_space = Box(-1.0, 1.0, (ACTION_SIZE,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.engine.task.seed(int(self.np_random.integers(2**32)))
        self.engine.reset()
        return self._observe(), self._info()

    def step(self, actions: Array) -> tuple[Array, Array, np.ndarray, np.ndarray, dict[str, Any]]:
        actions = np.array(actions, np.float32)
        if actions.shape != (self.num_envs, ACTION_SIZE) or not np.isfinite(actions).all():
            raise InputError(
                f"An action must be {ACTION_SIZE} finite numbers for each environment, not {actions!r:.80}."
            )
        if self._is_truncated().all():
            self.engine.reset()
            reward = np.zeros(self.num_envs)
        else:
            reward = self.engine.advance(torch.from_numpy(actions)).double().numpy()
        return self._observe(), reward, np.zeros(self.num_envs, bool), self._is_truncated(), self._info()

    def render(self) -> tuple[Image, ...] | None:
        """A picture (height, width, 3) of each environment from above."""
        if self.render_mode is None:
            return None
        return tuple(self._top_view(index).to_pixels(*IMAGE_SIZE) for index in range(self.num_envs))

    def _top_view(self, index: int) -> TopView:
        task, truth = self.engine.task, self.engine.state.truth
        return TopView(
            footprint=task.obj.footprint,
            pose=truth.pose[index].numpy(),
            goals=[truth.goal[index].numpy()],
            com=truth.conditions.com[index].numpy(),
            pusher=truth.rod[index].numpy(),
            pusher_radius=task.settings.pusher.radius,
            workspace=task.settings.workspace.outline(),
        )

    def _is_truncated(self) -> np.ndarray:
        return (self.engine.episode_length_buf >= self.engine.max_episode_length).numpy()

    def _observe(self) -> Array:
        groups = self.engine.get_observations()
        features = torch.cat([groups[name] for name in self._groups], dim=1)
        return features.clamp(-OBSERVATION_BOUND, OBSERVATION_BOUND).contiguous().numpy()

    def _info(self) -> dict[str, Any]:
        """As Gymnasium has it, each key comes with a mask of the environments that it holds for."""
        info = {INFO_KEYS[tag]: values.numpy().copy() for tag, values in goal_metrics(self.engine.state).items()}
        info["is_success"] = info["is_success"].astype(bool)
        return info | {f"_{key}": np.ones(self.num_envs, bool) for key in info}


class PushEnv(gymnasium.Env):
    """One pushing environment. It takes the arguments of `PushVectorEnv`, except `num_envs`."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": TaskSettings().rate}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self._vector = PushVectorEnv(1, render_mode=render_mode, **options)
        self.engine = self._vector.engine
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": self._vector.metadata["render_fps"]}
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._vector.np_random = self.np_random
        observations, info = self._vector.reset()
        return observations[0], _first_row(info)

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        observations, reward, terminated, truncated, info = self._vector.step(np.asarray(action)[None])
        return observations[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), _first_row(info)

    def render(self) -> Image | None:
        pictures = self._vector.render()
        return None if pictures is None else pictures[0]


def _first_row(info: dict[str, Any]) -> dict[str, Any]:
    return {key: info[key][0].item() for key in INFO_KEYS.values()}
