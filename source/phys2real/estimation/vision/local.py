"""Asking an open model on this machine, through transformers."""

import io
import zlib
from typing import Any

import torch
import transformers
from PIL import Image

from phys2real.core.errors import InputError
from phys2real.estimation.vision.queries import DRAWING_LABEL, PHOTO_LABEL, Question, Reply

MAX_TOKENS = 768
TEMPERATURE = 0.7


class LocalModel:
    """A `Provider` that runs an open model. It loads only safetensors weights, and none of the repository's code.

    Args:
        model: The Hugging Face Hub name, or the folder, of a model that accepts two pictures at once. The default is a
            download of about 17 GB, and needs a GPU with 24 GB, or twice that in memory on a CPU.
        device: The torch device.
        max_tokens: The limit on a reply. If None: `MAX_TOKENS`.
    """

    origin = "local"
    concurrency = 1

    def __init__(self, model: str, device: str, max_tokens: int | None = None) -> None:
        self.model = model
        self.max_tokens = max_tokens or MAX_TOKENS
        self._device = device

    def prepare(self) -> None:
        transformers.logging.set_verbosity_error()
        dtype = "float32" if self._device == "cpu" else "auto"  # most CPUs are many times slower in half precision
        try:  # safetensors only, and none of the repository's own code: the other ways run what they download
            self._processor: Any = transformers.AutoProcessor.from_pretrained(self.model, trust_remote_code=False)
            self._network: Any = transformers.AutoModelForImageTextToText.from_pretrained(
                self.model, use_safetensors=True, trust_remote_code=False, dtype=dtype
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot load {self.model} ({str(error).strip().splitlines()[0]:.200}). Check the network, or give "
                "--model the Hub name or the folder of a vision-language model with safetensors weights."
            ) from None
        self._network.to(self._device)
        if self._device == "cpu" and hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False  # or each picture becomes 17

    async def aclose(self) -> None:
        pass

    async def ask(self, question: Question) -> Reply:
        content = [
            {"type": "text", "text": PHOTO_LABEL},
            {"type": "image", "image": Image.open(io.BytesIO(question.photo.jpeg))},
            {"type": "text", "text": DRAWING_LABEL},
            {"type": "image", "image": Image.open(io.BytesIO(question.drawing)).convert("RGB")},
            {"type": "text", "text": question.prompt},
        ]
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._device, self._network.dtype)
        torch.manual_seed(zlib.crc32(question.photo.jpeg + f"{question.repeat} {question.seed}".encode()))
        output = self._network.generate(
            **inputs, max_new_tokens=self.max_tokens, do_sample=True, temperature=TEMPERATURE
        )
        prompt_length = inputs["input_ids"].shape[1]
        generated = output[0, prompt_length:]
        return Reply(
            text=self._processor.decode(generated, skip_special_tokens=True),
            fault="cut off" if len(generated) >= self.max_tokens else None,
            input_tokens=prompt_length,
            output_tokens=len(generated),
        )
