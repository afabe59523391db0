"""What a build is for."""

from dataclasses import dataclass

import torch

from ait_diffusion.runtime.bundle import Bundle
from ait_diffusion.runtime.manifest import Extent


@dataclass(frozen=True)
class Target:
    backend: str
    device: torch.device
    architecture: str
    width: Extent
    height: Extent
    max_batch: int
    pixels: int  # Of the image, per latent, along each side.
    library_kernels: bool = False  # Leave our Triton kernels out.
    jobs: int = 1
    has_device: bool = True  # False for a build from `--arch`, which can neither tune nor verify.
    vae_encoder: bool = True
    wide_range: bool = False  # For a network whose activations overflow fp16.

    @classmethod
    def of(cls, bundle: Bundle, device: str | None = None) -> "Target":
        """What `bundle` was built for, on this host."""
        m = bundle.manifest
        return cls(
            m.backend,
            bundle.check_host(device),
            m.architecture,
            m.width,
            m.height,
            m.max_batch,
            m.latents.pixels,
            vae_encoder="vae_encoder" in m.modules,
        )

    @property
    def build_device(self) -> torch.device:
        """Where weights are folded and the stock modules run."""
        return self.device if self.has_device else torch.device("cpu")

    @property
    def capability(self) -> int:
        """90 for sm_90, and 0 for a CPU."""
        return int(self.architecture.removeprefix("sm_")) if self.device.type == "cuda" else 0

    @property
    def uses_triton(self) -> bool:
        """Whether our Triton kernels compete with the libraries'."""
        return self.backend == "inductor" and self.capability >= 80 and not self.library_kernels

    @property
    def dtype(self) -> torch.dtype:
        if self.device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if self.wide_range else torch.float16

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")
