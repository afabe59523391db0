"""The checkpoint's safety checker, run as diffusers runs it."""

from pathlib import Path

import torch
from PIL import Image

from ait_diffusion.runtime.utils.quiet import no_loading_bars, no_log


class SafetyChecker:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
        from transformers import CLIPImageProcessorPil

        self._processor = CLIPImageProcessorPil.from_pretrained(folder / "feature_extractor")
        with no_loading_bars():
            self._model = StableDiffusionSafetyChecker.from_pretrained(folder / "safety_checker", dtype=dtype)
        self._model.to(device)

    def flags(self, image: Image.Image) -> bool:
        pixels = self._processor([image], return_tensors="pt").pixel_values
        # The checker blanks the images that it is given and logs that. The pipeline does both for itself.
        with no_log(type(self._model).__module__):
            _, flagged = self._model(pixels.to(self._model.device, self._model.dtype), torch.zeros(1, 1))
        return bool(flagged[0])
