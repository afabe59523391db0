"""The parts of a bundle that are not compiled, and the manifest that describes it all."""

import json
from importlib.metadata import version
from pathlib import Path

import torch

import ait_diffusion
from ait_diffusion.compile.backends.base import load_backend
from ait_diffusion.compile.bundle.adapters import BundledAdapters
from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime.bundle.bundle import describe_files
from ait_diffusion.runtime.bundle.manifest import File, Latents, Manifest, ModuleSpec, Text
from ait_diffusion.runtime.errors import CheckpointError
from ait_diffusion.runtime.utils.quiet import no_loading_bars


@no_loading_bars()
def copy_uncompiled_parts(checkpoint: Checkpoint, target: Target, folder: Path) -> None:
    """The tokenizer, the scheduler's configuration, the safety checker and the IP-Adapter."""
    for encoder in family_of(checkpoint).text_encoders:
        tokenizer = checkpoint.tokenizer(encoder.tokenizer)
        if len(tokenizer) > (size := checkpoint.config(encoder.part)["vocab_size"]):
            raise CheckpointError(
                f"the tokenizer has {len(tokenizer)} tokens, and the text encoder only {size}"
            )
        tokenizer.save_pretrained(folder / encoder.tokenizer)
    (folder / "scheduler").mkdir()
    (folder / "scheduler/scheduler_config.json").write_text(
        json.dumps(checkpoint.scheduler_config(), indent=2)
    )
    if checkpoint.has("safety_checker"):
        checkpoint.load("safety_checker", target.dtype).save_pretrained(folder / "safety_checker")  # type: ignore[operator]
        checkpoint.feature_extractor().save_pretrained(folder / "feature_extractor")
    if checkpoint.ip_adapter:
        checkpoint.ip_adapter.write(folder, checkpoint.meta_model("unet"), target.dtype)


def seal_files(folder: Path, names: list[str]) -> dict[str, File]:
    """Give finished files the folder's permissions, and return their entries for the manifest."""
    for name in names:  # safetensors writes for its owner alone, and a server may run as another user.
        (folder / name).chmod(folder.stat().st_mode & 0o666)
    return describe_files(folder, names)


def make_manifest(
    checkpoint: Checkpoint,
    target: Target,
    adapters: BundledAdapters,
    folder: Path,
    modules: dict[str, ModuleSpec],
) -> Manifest:
    backend, family, vae = load_backend(target.backend), family_of(checkpoint), checkpoint.config("vae")
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    pooling = checkpoint.config("text_encoder_2" if checkpoint.has("text_encoder_2") else "text_encoder")
    return Manifest(
        backend=target.backend,  # type: ignore[arg-type]
        source=checkpoint.source,
        revision=checkpoint.revision,
        changes=checkpoint.changes,
        family=family.name,
        device_type=target.device.type,  # type: ignore[arg-type]
        architecture=target.architecture,
        cpu_features=backend.cpu_features(target),
        dtype=target.dtype_name,
        versions={"ait-diffusion": ait_diffusion.__version__, "torch": str(torch.__version__)}
        | {name: version(name) for name in ("diffusers", "transformers")}
        | backend.versions(target),
        width=target.width,
        height=target.height,
        max_batch=target.max_batch,
        latents=Latents(
            channels=vae["latent_channels"],
            vae_scale_factor=target.vae_scale_factor,
            scaling_factor=vae["scaling_factor"],
        ),
        text=Text(
            norm_eps=checkpoint.config("text_encoder")["layer_norm_eps"],
            zero_negative=family.zeros_for_empty_negative_prompt,
            pools_at_largest_id=pooling["eos_token_id"] == 2,
        ),
        safety_checker=checkpoint.has("safety_checker"),
        loras=adapters.loras,
        inversions=adapters.inversions,
        ip_adapter=checkpoint.ip_adapter.spec(checkpoint.meta_model("unet"))
        if checkpoint.ip_adapter
        else None,
        tuned=target.device_present and not any(spec.fallbacks for spec in modules.values()),
        verified=target.device_present,
        pdl=target.capability >= 90 and any(spec.uses_triton for spec in modules.values()),
        modules=modules,
        files=seal_files(folder, files),
    )
