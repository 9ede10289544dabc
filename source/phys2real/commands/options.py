"""Checks of the options that several workflows share."""

from phys2real.core.errors import InputError

MAX_SEED = 2**32 - 1


def require_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"--seed must be from 0 to {MAX_SEED}, not {seed}.")
