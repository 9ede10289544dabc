"""SAM 2, through transformers: from points or a box on a picture to masks."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

from phys2real.core.errors import InputError
from phys2real.geometry.arrays import Array
from phys2real.scanning.view import Mask

MASK_SIDE = 256
"""SAM 2 draws its masks on a square of this many pixels a side, stretched over the picture."""
_INPUT_SIDE = 1024
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Proposal:
    """A mask that SAM 2 proposes, with the IoU that it predicts for it as its `confidence`."""

    logits: NDArray[np.float32]
    """The mask (MASK_SIDE, MASK_SIDE), positive inside."""
    confidence: float

    def mask(self, size: tuple[int, int]) -> Mask:
        """The mask in a picture of this width and height."""
        return cv2.resize(self.logits, size, interpolation=cv2.INTER_LINEAR) > 0

    @property
    def stability(self) -> float:
        """How little the mask changes with its threshold, from 0 to 1. It is near one if the outline is crisp."""
        return int((self.logits > 1).sum()) / max(1, int((self.logits > -1).sum()))


@dataclass(frozen=True)
class Encoded:
    """A picture's size, and its embeddings, which serve any number of prompts."""

    size: tuple[int, int]
    features: list[torch.Tensor]


class Sam:
    """The SAM 2 network. `model` is a name on the Hugging Face Hub, or a folder."""

    def __init__(self, model: str, device: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:  # safetensors only: the other formats run what they hold
            loaded: Any = transformers.Sam2Model.from_pretrained(model, use_safetensors=True, output_loading_info=True)
            network, loading_info = loaded
            if loading_info["missing_keys"]:
                raise ValueError("it is not a SAM 2 model")
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Cannot load {model} ({str(error).strip().splitlines()[0]:.160}). Check the network, or run "
                "`hf download facebook/sam2.1-hiera-tiny --local-dir sam2` elsewhere and give --model that folder."
            ) from None
        self._network: Any = network.to(device)
        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = device == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
        self._precision = torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16)
        self._device = device

    @torch.inference_mode()
    def encode(self, picture: Image.Image) -> Encoded:
        square = picture.resize((_INPUT_SIDE, _INPUT_SIDE), Image.Resampling.BILINEAR)
        pixels = (np.asarray(square) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
        with self._precision:
            batch = torch.tensor(pixels, dtype=torch.float32, device=self._device).permute(2, 0, 1)[None]
            return Encoded(picture.size, self._network.get_image_embeddings(batch))

    @torch.inference_mode()
    def propose(self, picture: Encoded, points: Array | None = None, box: Array | None = None) -> list[Proposal]:
        """Three masks for each set of `points` (sets, n, 2) on the object, or for a `box` (4,) around it."""
        zoom = _INPUT_SIDE / np.array(picture.size)
        prompts = {}
        if points is not None:
            prompts["input_points"] = (points * zoom)[None]
        if box is not None:
            prompts["input_boxes"] = (box * np.tile(zoom, 2))[None, None]
        inputs = {
            name: torch.tensor(value, dtype=torch.float32, device=self._device) for name, value in prompts.items()
        }
        with self._precision:
            output = self._network(image_embeddings=picture.features, **inputs)
        logits = output.pred_masks[0].flatten(0, 1).float().cpu().numpy()
        scores = output.iou_scores[0].flatten().float().tolist()
        return [Proposal(mask, score) for mask, score in zip(logits, scores, strict=True)]
