"""Choosing between the CPU and a GPU, and saying why a GPU that is there cannot be used."""

import subprocess
from typing import NamedTuple

import torch

from phys2real.core.errors import InputError
from phys2real.core.options import DeviceRequest
from phys2real.core.terminal import note

LEAST_DRIVER = 580
LEAST_CAPABILITY = (7, 5)
"""What torch's CUDA 13 build needs: this NVIDIA driver, and a Turing GPU or a later one."""


class CudaProblem(NamedTuple):
    """Why CUDA cannot be used."""

    cause: str
    remedy: str
    has_gpu: bool = True
    """Whether the machine has an NVIDIA driver that answers, so that its user would expect CUDA."""


def driver_version() -> str | None:
    """The NVIDIA driver's version, such as 535.216.01; None if none answers."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=30).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


def cuda_problem(gpu: int = 0) -> CudaProblem | None:
    """What keeps the machine's GPU of this number from being used, if anything does."""
    if torch.cuda.is_available():
        return _capability_problem(gpu)
    driver = driver_version()
    if driver is None:
        remedy = f"to use a GPU, install NVIDIA driver {LEAST_DRIVER} or later; in Docker, add --gpus all"
        return CudaProblem("no NVIDIA GPU answers", remedy, has_gpu=False)
    if torch.version.cuda is None:
        return CudaProblem("this torch is built for the CPU only", "delete .venv and use scripts/run")
    if int(driver.partition(".")[0]) < LEAST_DRIVER:
        cause = f"the NVIDIA driver is {driver}, and torch's CUDA {torch.version.cuda} needs {LEAST_DRIVER} or later"
        return CudaProblem(cause, "update the driver")
    return CudaProblem(f"driver {driver} answers, but torch sees no GPU", "check CUDA_VISIBLE_DEVICES, or reboot")


def _capability_problem(gpu: int) -> CudaProblem | None:
    """torch finds an older GPU, but has no kernels for it."""
    major, minor = torch.cuda.get_device_capability(gpu)
    if (major, minor) >= LEAST_CAPABILITY:
        return None
    least = ".".join(map(str, LEAST_CAPABILITY))
    cause = f"the {torch.cuda.get_device_name(gpu)} has compute capability {major}.{minor}, and CUDA 13 needs {least}"
    return CudaProblem(cause, "use a T4, an RTX 20 or a newer GPU")


def choose_device(request: DeviceRequest, gpu: int = 0) -> str:
    """torch's name of the device. With CUDA, the machine's GPU of the number `gpu` becomes the current one."""
    if request not in ("auto", "cpu", "cuda"):
        raise InputError(f"Unknown device {request!r}. Choose auto, cpu or cuda.")
    if request == "cpu":
        return "cpu"
    if torch.cuda.is_available() and gpu >= (count := torch.cuda.device_count()):
        raise InputError(f"There are more ranks than GPUs ({count}). Give torchrun --nproc-per-node gpu.")
    problem = cuda_problem(gpu)
    if problem is None:
        torch.cuda.set_device(gpu)
        return f"cuda:{gpu}"
    if request == "cuda":
        raise InputError(f"CUDA was asked for, but {problem.cause}. Use --device cpu; or {problem.remedy}.")
    if problem.has_gpu:
        note(f"Warning: running on the CPU, as {problem.cause}. For CUDA, {problem.remedy}.")
    return "cpu"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, torch or Warp has failed to allocate, on either device. Two of them say so only in words."""
    is_said = any(words in str(error) for words in ("can't allocate memory", "Failed to allocate", "out of memory"))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and is_said)
