"""Opening the depth camera that a cell file names."""

import time

from phys2real.core import plugins
from phys2real.core.errors import InputError
from phys2real.perception.cell_layout import DepthSettings
from phys2real.perception.frames import DepthCamera, DepthFrame, well_formed

LONGEST_AGE = 10.0
"""A user's frame that seems older than this [s], or to come from the future, was stamped by another clock."""


class _UsersCamera:
    """The camera that a user's `module:factory` makes. Whatever goes wrong in it becomes an `InputError`."""

    def __init__(self, import_path: str) -> None:
        self._name = import_path
        plugins.search_current_folder()
        factory = plugins.load(import_path)
        try:
            self._camera = factory()
        except Exception as error:
            raise self._failure(error) from None

    def read(self) -> DepthFrame | None:
        try:
            frame = self._camera.read()
            frame = None if frame is None else well_formed(frame)
        except InputError:
            raise
        except Exception as error:
            raise self._failure(error) from None
        if frame is not None and not 0 <= time.monotonic() - frame.time <= LONGEST_AGE:
            raise InputError(f"{self._name} stamps its frames by another clock. Give the time of time.monotonic().")
        return frame

    def close(self) -> None:
        self._camera.close()

    def _failure(self, error: Exception) -> InputError:
        return InputError(f"The camera {self._name} failed: {plugins.describe(error)}. Mend it, or check the device.")


def open_camera(settings: DepthSettings) -> DepthCamera:
    """Start the camera."""
    if settings.camera != "realsense":
        return _UsersCamera(settings.camera)
    from phys2real.perception.realsense import RealSense

    return RealSense(settings.resolution)
