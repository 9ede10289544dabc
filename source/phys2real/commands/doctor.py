"""`phys2real doctor`."""

import ctypes
import importlib
import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Literal, TextIO

from rich.table import Table

from phys2real.commands.config import (
    CommandConfig,
    json_option,
)
from phys2real.commands.output import print_json
from phys2real.control.batch import BatchController
from phys2real.control.registry import BUILT_IN_METHODS
from phys2real.core.errors import InputError, Phys2RealError
from phys2real.core.terminal import console
from phys2real.hardware.realtime import has_realtime_kernel, realtime_problem
from phys2real.perception.camera_access import realsense_access_problem, video_devices, webcam_access_problem
from phys2real.runs.run import SHIPPED_RUNS, ConfiguredRun
from phys2real.scanning import toolchain

REINSTALL = "delete .venv and use scripts/run, or install phys2real again"
PACKAGES = {
    "torch": "torch",
    "warp-lang": "warp",
    "rsl-rl-lib": "rsl_rl",
    "newton": "newton",
    "isaaclab": "isaaclab.app",
    "usd-exchange": "pxr.Usd",
    "onnxruntime": "onnxruntime",
    "tensorboard": "tensorboard",
    "trimesh": "trimesh",
    "anthropic": "anthropic",
    "pillow-heif": "pillow_heif",
    "transformers": "transformers",
}
"""The packages to check, each with a module of it that must import."""
EXTRAS = {"franka": "franky-control", "scan": "pycolmap", "ovphysx": "ovphysx", "isaacsim": "isaacsim"}
"""The optional extras, each with a package that shows it to be installed."""
SYSTEM_LIBRARIES = {
    "libusb-1.0.so.0": "libusb-1.0-0",
    "libEGL.so.1": "libegl1",
    "libGL.so.1": "libgl1",
    "libgomp.so.1": "libgomp1",
}
"""The libraries that Open3D links, each with its Debian package. scripts/environment.sh installs the same list."""


@dataclass(frozen=True)
class InstallCheck:
    """One row of the summary."""

    name: str
    status: Literal["ok", "absent", "broken"]
    """A missing optional part is `absent`. A missing required part is `broken`."""
    detail: str
    remedy: str = ""


@dataclass(frozen=True, kw_only=True)
class DoctorConfig(CommandConfig):
    """Check the installation, CUDA and the cameras, and say how to fix what is missing.

    The exit status is 1 only if something that training needs is broken. Having no GPU is not a failure.
    """

    json: bool = json_option()

    def main(self, stdout: TextIO) -> None:
        python = InstallCheck("Python", "ok", platform.python_version())
        installation = [*_packages(), *_libraries(), *_shipped_runs()]
        cuda = _cuda()
        on_cuda = [_gsplat()] if cuda.status == "ok" else []
        checks = [python, *installation, cuda, *on_cuda, _realtime(), _cameras(), *_extras()]
        broken = [check.name for check in checks if check.status == "broken"]
        if self.json:
            rows = [asdict(check) for check in checks]
            print_json(stdout, {"ok": not broken, "cuda": cuda.status == "ok", "checks": rows})
        else:
            table = Table("", "Status", "Found", "Remedy", box=None, pad_edge=False)
            for check in checks:
                style = "red" if check.status == "broken" else None
                table.add_row(check.name, check.status, check.detail, check.remedy, style=style)
            console(stdout).print(table)
        if broken:
            raise Phys2RealError(f"Not working: {', '.join(broken)}. The remedies are listed above.")


def _packages() -> Iterator[InstallCheck]:
    for package, module in PACKAGES.items():
        try:
            importlib.import_module(module)
            yield InstallCheck(package, "ok", metadata.version(package))
        except Exception as error:  # a broken install fails in any way at all
            yield InstallCheck(package, "broken", str(error), REINSTALL)


def _libraries() -> Iterator[InstallCheck]:
    for library, package in SYSTEM_LIBRARIES.items():
        try:
            ctypes.CDLL(library)
            yield InstallCheck(library, "ok", "")
        except OSError:
            yield InstallCheck(library, "absent", "`import` needs it, for Open3D", f"sudo apt-get install {package}")


def _shipped_runs() -> Iterator[InstallCheck]:
    for name, obj in {"any": "tblock", "tblock": None, "hammer": None}.items():
        try:
            for method in BUILT_IN_METHODS:
                BatchController(ConfiguredRun.open(SHIPPED_RUNS / name).with_object(obj), method)
            yield InstallCheck(f"run {name}", "ok", "")
        except InputError as error:
            yield InstallCheck(f"run {name}", "broken", str(error), REINSTALL)


def _cuda() -> InstallCheck:
    try:
        import torch
        import warp

        from phys2real.sim.devices import cuda_problem, driver_version

        if problem := cuda_problem():
            remedy = problem.remedy
            if not problem.has_gpu and has_realtime_kernel():
                remedy = "NVIDIA's driver does not support this real-time kernel; to use a GPU, boot an ordinary one"
            return InstallCheck("CUDA", "absent", f"{problem.cause}; everything runs on the CPU", remedy)
        torch.ones(1, device="cuda").add(1).item()
        warp.zeros(1, device="cuda")
        return InstallCheck(
            "CUDA", "ok", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, driver {driver_version()}"
        )
    except Exception as error:
        return InstallCheck("CUDA", "broken", str(error), "update the NVIDIA driver, or pass --device cpu")


def _gsplat() -> InstallCheck:
    if missing := toolchain.missing_programs():
        return InstallCheck(
            "gsplat on CUDA", "absent", f"no {' or '.join(missing)}, so `scan` fits on the CPU", toolchain.REMEDY
        )
    return InstallCheck("gsplat on CUDA", "ok", "it compiles at the first scan")


def _realtime() -> InstallCheck:
    if problem := realtime_problem():
        return InstallCheck("real time", "absent", "only a real arm needs it", problem)
    return InstallCheck("real time", "ok", "")


def _cameras() -> InstallCheck:
    devices = video_devices()
    problems = [realsense_access_problem(), *(webcam_access_problem(str(device)) for device in devices)]
    if problem := next(filter(None, problems), None):
        return InstallCheck("cameras", "absent", "one is plugged in, but may not be opened", problem)
    if not devices:
        return InstallCheck("cameras", "absent", "none is plugged in; only a real arm's tracker may need one")
    return InstallCheck("cameras", "ok", f"{len(devices)} video device(s)")


def _extras() -> Iterator[InstallCheck]:
    for extra, package in EXTRAS.items():
        try:
            yield InstallCheck(f"extra {extra}", "ok", metadata.version(package))
        except metadata.PackageNotFoundError:
            remedy = f"in a checkout: uv pip install -e '.[{extra}]'"
            if extra not in ("franka", "scan"):
                remedy = "under NVIDIA's own terms; see docs/training.md"
            yield InstallCheck(f"extra {extra}", "absent", "optional", remedy)
