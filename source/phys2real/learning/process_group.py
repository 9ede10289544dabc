"""The processes that torchrun starts on one run.

Rank 0 leads: it alone reads and writes the run folder. The others train a private copy of it, which averaged gradients
keep equal, so machines need share no disk.
"""

import io
import tempfile
import textwrap
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from phys2real.core.errors import Phys2RealError
from phys2real.learning.rank import Rank
from phys2real.runs.run import OBJECT_FOLDER, OBJECTS_FOLDER, RUN_FILE, Run

PATIENCE = timedelta(minutes=15)
"""How long a rank waits for the others, which may be compiling Isaac Lab's kernels."""


@contextmanager
def leading(run: Run, device: str) -> Iterator[None]:
    """Hand `run` as it stands to the other ranks, if there are any, and train with them inside the block."""
    if Rank.of_this_process().total == 1:
        yield
        return
    with _process_group(device):
        _broadcast(packed(run), device)
        yield


def packed(run: Run) -> bytes:
    """A ZIP archive of all that another rank needs of the run."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        for pattern in (RUN_FILE, f"{OBJECT_FOLDER}/*", f"{OBJECTS_FOLDER}/*/*", "checkpoints/*.pt"):
            for path in run.folder.glob(pattern):
                files.writestr(str(path.relative_to(run.folder)), path.read_bytes())
    return archive.getvalue()


@contextmanager
def following(device: str) -> Iterator[Run]:
    """Yield this rank's copy of the leader's run."""
    with _process_group(device), tempfile.TemporaryDirectory(prefix="phys2real-rank-") as folder:
        with zipfile.ZipFile(io.BytesIO(_broadcast(b"", device))) as files:
            files.extractall(folder)
        yield Run.open(folder, finished=False)


@contextmanager
def _process_group(device: str) -> Iterator[None]:
    try:
        distributed.init_process_group("gloo" if device == "cpu" else "nccl", timeout=PATIENCE)
        yield
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or "gloo" in str(error)):
            raise
        raise Phys2RealError(
            f"Another rank stopped or cannot be reached ({textwrap.shorten(str(error), 400)}). "
            "The run keeps its checkpoints: the same command carries on."
        ) from None
    # Not after a failure: NCCL would wait for the ranks that are gone.
    distributed.destroy_process_group()


def _broadcast(content: bytes, device: str) -> bytes:
    """The leader's `content`. torch's own way to send objects would unpickle what came over the network."""
    size = torch.tensor([len(content)], device=device)
    distributed.broadcast(size, src=0)
    data = torch.frombuffer(bytearray(content or int(size)), dtype=torch.uint8).to(device)
    distributed.broadcast(data, src=0)
    return data.cpu().numpy().tobytes()
