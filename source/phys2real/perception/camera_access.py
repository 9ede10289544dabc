"""Diagnosing missing permissions on camera devices. OpenCV and librealsense report them as an absent camera."""

import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
"""The folder that holds sys/ and dev/."""
UDEV_RULES = "https://github.com/realsenseai/librealsense/blob/master/config/99-realsense-libusb.rules"
_REALSENSE_REMEDY = (
    f"Install its udev rules: copy {UDEV_RULES} to /etc/udev/rules.d, run `sudo udevadm control --reload-rules`, and "
    "plug it in again."
)
_WEBCAM_REMEDY = "Run `sudo usermod -aG video $USER`, and log in again."


def realsense_access_problem() -> str | None:
    """A message with its remedy if a RealSense is plugged in that this user may not open; otherwise None."""
    for device in _realsense_devices():
        if _is_denied(device):
            return f"This user may not open the RealSense at {device}. {_REALSENSE_REMEDY}"
    return None


def webcam_access_problem(camera: int | str) -> str | None:
    """A message with its remedy if this user may not open the `camera` (an OpenCV index or a path); otherwise None."""
    device = ROOT / f"dev/video{camera}" if isinstance(camera, int) else Path(camera)
    return f"This user may not open the camera at {device}. {_WEBCAM_REMEDY}" if _is_denied(device) else None


def video_devices() -> list[Path]:
    """The device files of all Video4Linux cameras. A RealSense has several."""
    return sorted(ROOT.glob("dev/video[0-9]*"))


def _is_denied(device: Path) -> bool:
    return device.exists() and not os.access(device, os.R_OK | os.W_OK)


def _realsense_devices() -> Iterator[Path]:
    """The video and USB device files of each RealSense. Which of them librealsense opens depends on its build."""
    for usb in sorted(ROOT.glob("sys/bus/usb/devices/*")):
        try:
            product, bus, number = ((usb / name).read_text() for name in ("product", "busnum", "devnum"))
        except (OSError, UnicodeError):  # an interface, a device without a name, or one that was just unplugged
            continue
        if "realsense" in product.lower():
            yield from (ROOT / "dev" / video.name for video in sorted(usb.glob("*/video4linux/video*")))
            yield ROOT / f"dev/bus/usb/{int(bus):03d}/{int(number):03d}"
