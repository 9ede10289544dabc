"""Data-parallel training in the processes that torchrun starts.

Each process (a rank) steps its own environments, and gradients are averaged over the ranks, by NCCL on GPUs and by gloo
on the CPU. Rank 0 alone prints, and reads and writes the run folder. It sends a copy of the run to the other ranks, so
the machines need no shared disk, and a run can resume with another number of ranks.

torch is imported inside the functions, because `train` asks for its rank before it loads anything slow.
"""

import io
import os
import tempfile
import textwrap
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from phys2real.core.errors import InputError, Phys2RealError
from phys2real.runs.run import OBJECT_FOLDER, OBJECTS_FOLDER, RUN_FILE, Run

RANK_TIMEOUT = timedelta(minutes=15)
"""How long a rank waits for the others, which may be compiling Isaac Lab's kernels."""


@dataclass(frozen=True)
class Rank:
    """A process's place among those that train together. Without torchrun, it is rank 0 of 1."""

    number: int
    """The global rank, from 0."""
    on_this_machine: int
    """The local rank, which is also the index of the process's GPU."""
    total: int
    """The world size."""

    @classmethod
    def of_this_process(cls) -> "Rank":
        """Read the environment variables that torchrun sets."""
        if (total := os.environ.get("WORLD_SIZE") or "1") == "1":
            return cls(0, 0, 1)
        if missing := [name for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise InputError(f"WORLD_SIZE is {total}, but {missing[0]} is not set. Start with torchrun, or unset it.")
        return cls(int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), int(total))

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which writes the run and prints."""
        return self.number == 0


@contextmanager
def leading(run: Run, device: str) -> Iterator[None]:
    """On rank 0: send the run to the other ranks, if there are any, and keep the process group open in the block."""
    if Rank.of_this_process().total == 1:
        yield
        return
    with _process_group(device):
        _broadcast(packed(run), device)
        yield


@contextmanager
def following(device: str) -> Iterator[Run]:
    """On any other rank: yield a temporary copy of rank 0's run, and keep the process group open in the block."""
    with _process_group(device), tempfile.TemporaryDirectory(prefix="phys2real-rank-") as folder:
        with zipfile.ZipFile(io.BytesIO(_broadcast(b"", device))) as files:
            files.extractall(folder)
        yield Run.open(folder, finished=False)


def packed(run: Run) -> bytes:
    """A ZIP archive of what another rank needs: run.json, the objects and the checkpoints."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        for pattern in (RUN_FILE, f"{OBJECT_FOLDER}/*", f"{OBJECTS_FOLDER}/*/*", "checkpoints/*.pt"):
            for path in run.folder.glob(pattern):
                files.writestr(str(path.relative_to(run.folder)), path.read_bytes())
    return archive.getvalue()


@contextmanager
def _process_group(device: str) -> Iterator[None]:
    from torch import distributed

    try:
        distributed.init_process_group("gloo" if device == "cpu" else "nccl", timeout=RANK_TIMEOUT)
        yield
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or "gloo" in str(error)):
            raise
        raise Phys2RealError(
            f"Another rank stopped or cannot be reached ({textwrap.shorten(str(error), 400)}). "
            "The run keeps its checkpoints: the same command carries on."
        ) from None
    # This is skipped after a failure, because NCCL would wait for the ranks that are gone.
    distributed.destroy_process_group()


def _broadcast(content: bytes, device: str) -> bytes:
    """Rank 0's `content`, on every rank. torch's `broadcast_object_list` would unpickle data from the network."""
    import torch

    size = torch.tensor([len(content)], device=device)
    torch.distributed.broadcast(size, src=0)
    data = torch.frombuffer(bytearray(content or int(size)), dtype=torch.uint8).to(device)
    torch.distributed.broadcast(data, src=0)
    return data.cpu().numpy().tobytes()
