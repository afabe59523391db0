"""The checkpoint's safety checker, run as diffusers runs it."""

from collections.abc import Mapping

import torch
from PIL import Image

from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.reading import TensorFile
from ait_diffusion.runtime.utils.imports import lazy_imports
from ait_diffusion.runtime.utils.quiet import no_loading_bars, no_log


class SafetyChecker:
    def __init__(
        self, bundle: Bundle, files: Mapping[str, TensorFile], device: torch.device, dtype: torch.dtype
    ) -> None:
        weights: dict[str, torch.Tensor] = {}
        for name, file in files.items():
            if name.startswith("safety_checker/"):
                weights |= file.tensors
        with lazy_imports, no_loading_bars():
            from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
            from transformers import CLIPConfig, CLIPImageProcessorPil

            self._processor = CLIPImageProcessorPil.from_pretrained(bundle.path / "feature_extractor")
            config = CLIPConfig.from_pretrained(bundle.path / "safety_checker")
            self._model = StableDiffusionSafetyChecker.from_pretrained(
                None, config=config, state_dict=weights, dtype=dtype
            )
        self._model.to(device)

    def flags(self, image: Image.Image) -> bool:
        pixels = self._processor([image], return_tensors="pt").pixel_values
        # The checker blanks the images that it is given and logs that. The pipeline does both for itself.
        with no_log(type(self._model).__module__):
            _, flagged = self._model(pixels.to(self._model.device, self._model.dtype), torch.zeros(1, 1))
        return bool(flagged[0])
