"""What a build is for."""

from dataclasses import dataclass

import torch

from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import Extent

DTYPES = {"cuda": ("float16", "bfloat16"), "cpu": ("float32", "bfloat16")}  # The default comes first.


@dataclass(frozen=True)
class Target:
    backend: str
    device: torch.device
    architecture: str
    width: Extent
    height: Extent
    max_batch: int
    vae_scale_factor: int
    library_kernels: bool = False  # Leave our Triton kernels out.
    jobs: int = 1
    device_present: bool = True  # False for a build from `--arch`, which can neither tune nor verify.
    vae_encoder: bool = True
    precision: str | None = None  # A dtype's name, in place of the device's usual one.

    @classmethod
    def of(cls, bundle: Bundle, device: str | None = None) -> "Target":
        """What `bundle` was built for, on this host."""
        manifest = bundle.manifest
        return cls(
            manifest.backend,
            bundle.check_host(device),
            manifest.architecture,
            manifest.width,
            manifest.height,
            manifest.max_batch,
            manifest.latents.vae_scale_factor,
            vae_encoder="vae_encoder" in manifest.modules,
            precision=manifest.dtype,
        )

    @property
    def build_device(self) -> torch.device:
        """Where weights are folded and the reference modules run."""
        return self.device if self.device_present else torch.device("cpu")

    @property
    def capability(self) -> int:
        """90 for sm_90, and 0 for a CPU."""
        return int(self.architecture.removeprefix("sm_")) if self.device.type == "cuda" else 0

    @property
    def uses_triton(self) -> bool:
        """Whether our Triton kernels compete with the libraries'."""
        return self.backend == "inductor" and self.capability >= 80 and not self.library_kernels

    @property
    def dtype_name(self) -> str:
        return self.precision or DTYPES[self.device.type][0]

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)
