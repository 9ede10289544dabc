"""The vector environment for Stable-Baselines3, which has a vector interface of its own. It needs the `sb3` extra."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from phys2real.geometry.arrays import Array
from phys2real.gym.environments import INFO_KEYS, PushVectorEnv


def make_sb3_env(num_envs: int, **options: Any) -> VecMonitor:
    """Many environments in one process, which log returns and success rates. `options` go to `PushVectorEnv`."""
    return VecMonitor(_Sb3VecEnv(PushVectorEnv(num_envs, **options)))


class _Sb3VecEnv(VecEnv):
    """An adapter for Stable-Baselines3, where an episode's last step returns the next one's first observation."""

    def __init__(self, envs: PushVectorEnv) -> None:
        self._envs = envs
        self._seed: int | None = None
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def seed(self, seed: int | None = None) -> list[int | None]:
        self._seed = seed
        return [seed] * self.num_envs

    def reset(self) -> Array:
        observations, _ = self._envs.reset(seed=self._seed)
        self._seed = None
        return observations

    def step_async(self, actions: Array) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Array, Array, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, _, truncated, info = self._envs.step(self._actions)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        if truncated.all():
            for index, each in enumerate(infos):
                each |= {key: info[key][index].item() for key in INFO_KEYS.values()}
                each |= {"terminal_observation": observations[index], "TimeLimit.truncated": True}
            observations = self.reset()
        return observations, rewards, truncated, infos

    def get_images(self) -> list[np.ndarray | None]:
        return list(self._envs.render() or [])

    def close(self) -> None:
        self._envs.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self._envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """The environments share their attributes, so it is set for all of them."""
        setattr(self._envs, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        result = getattr(self._envs, method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
