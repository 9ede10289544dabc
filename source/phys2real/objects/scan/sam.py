"""SAM 2, through transformers: from points or a box on a picture to masks."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

from phys2real.errors import InputError
from phys2real.objects.scan.view import Array, Mask

_SIDE = 1024
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Proposal:
    logits: NDArray[np.float32]
    """(256, 256), stretched over the picture; positive inside."""
    confidence: float

    def mask(self, size: tuple[int, int]) -> Mask:
        return cv2.resize(self.logits, size, interpolation=cv2.INTER_LINEAR) > 0

    @property
    def stability(self) -> float:
        """Near one if the outline is crisp."""
        return int((self.logits > 1).sum()) / max(1, int((self.logits > -1).sum()))


@dataclass(frozen=True)
class Encoded:
    size: tuple[int, int]
    features: list[torch.Tensor]


class Sam:
    def __init__(self, model: str, device: str) -> None:
        """`model` is a name on the Hugging Face Hub, or a folder."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:  # safetensors only: the other formats run what they hold
            loaded: Any = transformers.Sam2Model.from_pretrained(model, use_safetensors=True, output_loading_info=True)
            network, found = loaded
            if found["missing_keys"]:
                raise ValueError("it is not a SAM 2 model")
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Cannot load {model} ({str(error).strip().splitlines()[0]:.160}). Check the network, or run "
                "`hf download facebook/sam2.1-hiera-tiny --local-dir sam2` elsewhere and give --model that folder."
            ) from None
        self._network: Any = network.to(device)
        capabilities = torch.cpu.get_capabilities()
        is_native = device == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
        self._precision = torch.autocast("cpu", torch.bfloat16, enabled=is_native)
        self._device = device

    @torch.inference_mode()
    def encode(self, picture: Image.Image) -> Encoded:
        pixels = (np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)) / 255 - _MEAN) / _DEVIATION
        with self._precision:
            batch = torch.tensor(pixels, dtype=torch.float32, device=self._device).permute(2, 0, 1)[None]
            return Encoded(picture.size, self._network.get_image_embeddings(batch))

    @torch.inference_mode()
    def propose(self, picture: Encoded, points: Array | None = None, box: Array | None = None) -> list[Proposal]:
        """Three for each set of `points` (sets, n, 2) on the object. A `box` (left, top, right, bottom) is one set."""
        zoom, prompts = _SIDE / np.array(picture.size), {}
        if points is not None:
            prompts["input_points"] = (points * zoom)[None]
        if box is not None:
            prompts["input_boxes"] = (box * np.tile(zoom, 2))[None, None]
        inputs = {
            name: torch.tensor(value, dtype=torch.float32, device=self._device) for name, value in prompts.items()
        }
        with self._precision:
            output = self._network(image_embeddings=picture.features, **inputs)
        logits, scores = (found[0].flatten(0, 1).float().cpu() for found in (output.pred_masks, output.iou_scores))
        return list(map(Proposal, logits.numpy(), scores.tolist()))
