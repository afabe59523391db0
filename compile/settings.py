"""What the user asked to build, and the Target that it means for a checkpoint."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ait_diffusion.compile.backends.aitemplate import install
from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.target import DTYPES, Target
from ait_diffusion.runtime.bundle.manifest import Extent
from ait_diffusion.runtime.device import host
from ait_diffusion.runtime.errors import BuildError

Span = tuple[int, int]


@dataclass(frozen=True)
class Settings:
    model: str
    out: Path | None = None
    backend: str = "auto"
    device: str | None = None
    dtype: str | None = None
    width: Span | None = None
    height: Span | None = None
    batch_size: int = 4
    revision: str | None = None
    token: str | None = None
    safety_checker: bool = True
    library_kernels: bool = False
    jobs: int | None = None
    arch: str | None = None  # Build for this GPU architecture, without using a GPU.
    timeout: float | None = None  # Seconds for each component.
    force: bool = False  # Build even if the bundle is up to date.
    vae: str | None = None
    controlnet: str | tuple[str, ...] | None = None
    ip_adapter: str | None = None
    image_encoder: str | None = None
    prediction_type: str | None = None
    vae_encoder: bool = True
    loras: dict[str, Path] = field(default_factory=dict)
    inversions: tuple[tuple[str | None, Path], ...] = ()  # Each with its word, if one was chosen.


def choose_backend(settings: Settings, device: str) -> tuple[str, str]:
    """The back end for a build that runs on `device`, and why, if the choice was left to us."""
    if settings.arch and (settings.device or settings.backend == "inductor"):
        raise BuildError(
            f"--arch cannot be used with {'--device' if settings.device else '--backend inductor'}",
            cause="--arch builds with AITemplate, and uses no device",
            fix="leave out one of the two",
        )
    if settings.backend == "aitemplate" and device == "cpu" and not settings.arch:
        raise BuildError(
            "the aitemplate back end builds only for NVIDIA GPUs",
            cause="--device is cpu" if settings.device else "this machine shows no GPU",
            fix=f"name the GPU that will run the bundle with --arch ({', '.join(install.ARCHITECTURES)})",
        )
    if settings.backend != "auto":
        return settings.backend, ""
    if settings.arch:
        return "aitemplate", "only it can build without the GPU"
    if device == "cpu":
        return "inductor", "the device is the CPU"
    if not install.find():
        return "inductor", "AITemplate is not installed"
    return "aitemplate", "it is installed and the device is a GPU"


def _extent(name: str, span: Span | None, native: int, multiple: int) -> Extent:
    low, high = span or (max(native // 2 // multiple, 1) * multiple, 2 * native)
    if low % multiple or high % multiple:
        raise BuildError(f"--{name} must be a multiple of {multiple}, not {low if low % multiple else high}")
    return Extent(min=low, max=high, native=min(max(native, low), high), multiple=multiple)


def make_target(settings: Settings, checkpoint: Checkpoint, backend: str = "inductor") -> Target:
    family = family_of(checkpoint)
    family.check()
    device = torch.device("cuda", 0) if settings.arch else host.find_device(settings.device)
    architecture = settings.arch or host.architecture(device)
    if settings.dtype not in (None, *DTYPES[device.type]):
        raise BuildError(
            f"--dtype {settings.dtype} cannot be built for {device}",
            fix=f"use {' or '.join(DTYPES[device.type])}; bfloat16 has the range of float32",
        )
    lacks_bf16 = device.type == "cuda" and int(architecture[3:]) < 80
    if lacks_bf16 and settings.dtype == "bfloat16":
        raise BuildError(
            f"--dtype bfloat16 cannot be built for {architecture}",
            cause="GPUs before sm_80 have no bf16",
            fix="leave that option out",
        )
    if lacks_bf16 and family.vae_overflows_fp16:
        raise BuildError(
            f"SDXL's VAE cannot be built for {architecture}",
            cause="it overflows fp16, and GPUs before sm_80 have no bf16",
            fix="use a VAE made for fp16: --vae madebyollin/sdxl-vae-fp16-fix",
        )
    if checkpoint.is_inpainting and not settings.vae_encoder:
        raise BuildError(
            f"{checkpoint.source} cannot be built with --no-vae-encoder",
            cause="it is an inpainting model, which encodes a masked picture for every image",
            fix="leave that option out",
        )
    vae_scale_factor = 2 ** (len(checkpoint.config("vae")["block_out_channels"]) - 1)
    size = checkpoint.config("unet")["sample_size"]
    height, width = (side * vae_scale_factor for side in ([size, size] if isinstance(size, int) else size))
    return Target(
        backend=backend,
        device=device,
        architecture=architecture,
        width=_extent("width", settings.width, width, max(8, vae_scale_factor)),
        height=_extent("height", settings.height, height, max(8, vae_scale_factor)),
        max_batch=settings.batch_size,
        vae_scale_factor=vae_scale_factor,
        library_kernels=settings.library_kernels,
        jobs=settings.jobs or len(os.sched_getaffinity(0)),
        device_present=not settings.arch,
        vae_encoder=settings.vae_encoder,
        precision=settings.dtype,
    )
