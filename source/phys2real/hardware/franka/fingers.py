"""Whether the Hand's fingers are closed. They are only ever read, never moved."""

import socket

import franky

from phys2real.core.errors import InputError

HAND_PORT = 1338
"""The TCP port on which the arm's controller serves the Hand."""
CONNECT_SECONDS = 1.0
MAX_OPENING = 0.002
"""Fingers that are up to this far apart count as closed [m]."""


def read_opening(host: str) -> float:
    """The distance [m] between the fingers of the Hand on the arm at `host`. Raises `InputError` if it does not answer.

    The connection is given up at once, since the Hand takes one client and the operator may need it.
    """
    try:
        socket.create_connection((host, HAND_PORT), timeout=CONNECT_SECONDS).close()  # libfranka would wait a minute
        return float(franky.Gripper(host).width)
    except (OSError, franky.NetworkException, franky.ProtocolException, franky.IncompatibleVersionException):
        raise InputError(
            "The Hand does not answer, so its fingers may be open. Close any other program that uses it; in Desk, "
            "see that it is connected, choose Execution and activate FCI."
        ) from None


def require_closed(opening: float) -> None:
    """Refuse fingers that are open. `opening` is as `read_opening` gives it."""
    if not opening <= MAX_OPENING:
        raise InputError(f"The Hand's fingers are {1000 * opening:.0f} mm apart. Close them on nothing, in Desk.")
