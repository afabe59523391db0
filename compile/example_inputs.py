"""Seeded tensors and images, for verifying, tuning and benchmarking."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.options import Task


class RandomTensors:
    """Values are sampled in fp32 and then rounded, so that every dtype sees the same ones."""

    def __init__(self, seed: int = 0, device: torch.device | str = "cpu") -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, shape: Sequence[int], dtype: torch.dtype, mean: float = 0, std: float = 1) -> Tensor:
        return self._empty(shape).normal_(mean, std, generator=self._generator).to(dtype)

    def uniform(self, shape: Sequence[int], dtype: torch.dtype, low: float, high: float) -> Tensor:
        return self._empty(shape).uniform_(low, high, generator=self._generator).to(dtype)

    def integers(self, shape: Sequence[int], dtype: torch.dtype, stop: int) -> Tensor:
        return torch.randint(stop, tuple(shape), generator=self._generator, device=self._device).to(dtype)

    def _empty(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(tuple(shape), dtype=torch.float32, device=self._device)


@lru_cache(maxsize=16)  # `bench` asks for it inside the calls that it times.
def example_photo(width: int, height: int, seed: int = 0) -> Image.Image:
    colours = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def task_images(task: Task, width: int, height: int) -> dict[str, Image.Image]:
    """The options that make a request one of `task`."""
    if task == "txt2img":
        return {}
    images = {"image": example_photo(width, height)}
    if task == "inpaint":
        images["mask_image"] = Image.new("L", (width, height))
        images["mask_image"].paste(255, (width // 4, height // 4, width, height))
    return images


def example_images(manifest: Manifest, width: int, height: int, task: Task = "txt2img") -> dict[str, Any]:
    """Those of `task`, and those that feed the bundle's ControlNets, IP-Adapter and inpainting UNet."""
    is_inpainting = "inpaint" in manifest.modules["unet"].inputs
    images: dict[str, Any] = task_images("inpaint" if is_inpainting else task, width, height)
    if controls := [example_photo(width, height, seed) for seed in range(manifest.controlnets)]:
        images["control_image"] = controls if len(controls) > 1 else controls[0]
    if manifest.ip_adapter:
        images["ip_adapter_image"] = example_photo(width, height)
    return images
