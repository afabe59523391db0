"""Checkpoint to bundle: check the request and the machine, build and prove it, then publish it."""

import json
import os
import shutil
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

import ait_diffusion
from ait_diffusion.compile import cache, preflight
from ait_diffusion.compile.additions import Additions, check_additions
from ait_diffusion.compile.backends import load_backend
from ait_diffusion.compile.backends.aitemplate.primitives import refuse_unsupported
from ait_diffusion.compile.checkpoint import Checkpoint, resolve
from ait_diffusion.compile.components import Component, components_of
from ait_diffusion.compile.files import INDEX, read_json
from ait_diffusion.compile.progress import Progress
from ait_diffusion.compile.publish import check_destination, staged
from ait_diffusion.compile.settings import Settings, choose_backend, make_target
from ait_diffusion.compile.steps import Steps
from ait_diffusion.compile.target import Target
from ait_diffusion.compile.worker import Workers
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.bundle import Bundle, describe_files
from ait_diffusion.runtime.errors import CheckpointError, RequestError
from ait_diffusion.runtime.manifest import Latents, Manifest, ModuleSpec, Text
from ait_diffusion.runtime.quiet import no_loading_bars
from ait_diffusion.runtime.schedule import plan

PROCESS_BYTES = 1 << 30  # What torch, diffusers and a compiler take before any weights.


def build(settings: Settings, progress: Progress) -> Bundle:
    if settings.out:
        check_destination(settings.out)
    device = settings.device or ("cuda" if not settings.arch and preflight.has_gpu() else "cpu")
    backend, reason = choose_backend(settings, device)
    checks = preflight.run_checks(device, backend=backend)
    # Cached modules need no tools, so a build that may find them all asks for tools at its first miss.
    preflight.require(check for check in checks if check.name not in preflight.TOOLS or cache.is_empty())
    if reason:
        progress.say(f"using the {backend} back end: {reason}")
    checkpoint = resolve(
        settings.model,
        revision=settings.revision,
        token=settings.token,
        safety_checker=settings.safety_checker,
        vae=settings.vae,
        controlnet=settings.controlnet,
        prediction_type=settings.prediction_type,
    )
    out = settings.out or paths.bundles() / checkpoint.name
    check_destination(out)
    checkpoint.check_stock_parts()
    target = make_target(settings, checkpoint, backend)
    components = components_of(checkpoint, target)
    additions = check_additions(settings, components)
    at_once = _check_resources(components, target, out)
    if backend == "aitemplate":  # Its builds are long, so no network starts before all are known to lower.
        refuse_unsupported(*(program for each in components for program in each.programs().values()))
    progress.say(
        f"building {checkpoint.source} with {target.backend} for {target.device} ({target.architecture}): "
        f"width {target.width}, height {target.height}, up to {target.max_batch} images"
    )
    if not target.has_device:
        progress.say("no GPU is used, so the bundle is untuned, and unverified until it is first loaded")
    with staged(out) as folder:
        _copy_stock_parts(checkpoint, target, folder)
        additions.copy_to(folder)
        workers = Workers(paths.logs() / checkpoint.name, settings.timeout)
        steps = Steps(checkpoint, target, folder, at_once, workers, progress)
        manifest = steps.run(partial(_describe, checkpoint, target, additions, folder))
        (folder / paths.MANIFEST).write_text(manifest.model_dump_json(indent=1))
    return Bundle.open(out)


def _check_resources(components: list[Component], target: Target, out: Path) -> int:
    """Refuse a build that cannot fit, and return how many components to build at once."""
    counts = [sum(p.numel() for p in c.skeleton().parameters()) for c in components]
    # The stock module in fp32, and its folded copy.
    needs = [count * (4 + target.dtype.itemsize) + PROCESS_BYTES for count in counts]
    checks = preflight.run_checks(
        str(target.build_device),
        backend=target.backend,
        memory_bytes=max(needs),
        device_bytes=max(needs),
        disk={
            out: int(sum(counts) * target.dtype.itemsize * 1.2) + _checker_bytes(components[0].checkpoint),
            paths.home(): 200 << 20,
            Path(tempfile.gettempdir()): 1 << 30,  # Precompiled headers.
        },
    )
    preflight.require(check for check in checks if check.name not in preflight.TOOLS)
    # On the CPU, verification at full size takes several GB for each component.
    is_heavy = target.build_device.type == "cpu" and max(needs) > 2 * PROCESS_BYTES and target.jobs < 8
    return (
        1 if is_heavy or preflight.available_memory() < 2 * sum(needs) else min(len(components), target.jobs)
    )


def _checker_bytes(checkpoint: Checkpoint) -> int:
    return checkpoint.weight_bytes("safety_checker") if checkpoint.has("safety_checker") else 0


@no_loading_bars()
def _copy_stock_parts(checkpoint: Checkpoint, target: Target, folder: Path) -> None:
    """What runs uncompiled: the tokenizer, the scheduler's configuration and the safety checker."""
    from transformers import CLIPTokenizer

    for suffix in ("", "_2") if checkpoint.family == "sdxl" else ("",):
        tokenizer = CLIPTokenizer.from_pretrained(checkpoint.folder / f"tokenizer{suffix}")
        if len(tokenizer) > (size := checkpoint.config(f"text_encoder{suffix}")["vocab_size"]):
            raise CheckpointError(
                f"the tokenizer has {len(tokenizer)} tokens, and the text encoder only {size}"
            )
        tokenizer.save_pretrained(folder / f"tokenizer{suffix}")
    config = checkpoint.scheduler_config()
    try:
        plan(json.dumps(config), None, 20)
    except RequestError as error:
        raise CheckpointError(
            f"the scheduler {config['_class_name']} is not supported",
            cause=error.cause,
            fix="name another in the checkpoint's model_index.json, such as EulerDiscreteScheduler",
        ) from None
    (folder / "scheduler").mkdir()
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(config, indent=2))
    if checkpoint.has("safety_checker"):
        checkpoint.load("safety_checker", target.dtype).save_pretrained(folder / "safety_checker")  # type: ignore[operator]
        shutil.copytree(
            checkpoint.folder / "feature_extractor",
            folder / "feature_extractor",
            copy_function=shutil.copyfile,
        )


def _describe(
    checkpoint: Checkpoint, target: Target, additions: Additions, folder: Path, modules: dict[str, ModuleSpec]
) -> Manifest:
    backend, vae = load_backend(target.backend), checkpoint.config("vae")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:  # safetensors writes for its owner alone, and a server may run as another user.
        os.chmod(path, folder.stat().st_mode & 0o666)
    return Manifest(
        backend=target.backend,  # type: ignore[arg-type]
        source=checkpoint.source,
        revision=checkpoint.revision,
        changes=checkpoint.changes,
        family=checkpoint.family,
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
            channels=vae["latent_channels"], pixels=target.pixels, scaling_factor=vae["scaling_factor"]
        ),
        text=Text(
            norm_eps=checkpoint.config("text_encoder")["layer_norm_eps"],
            zero_negative=checkpoint.family == "sdxl"
            and read_json(checkpoint.folder / INDEX).get("force_zeros_for_empty_prompt", True),
        ),
        safety_checker=checkpoint.has("safety_checker"),
        loras=additions.loras,
        inversions=additions.inversions,
        tuned=target.has_device and not any(spec.fallbacks for spec in modules.values()),
        verified=target.has_device,
        pdl=target.capability >= 90 and any(spec.uses_triton for spec in modules.values()),
        modules=modules,
        files=describe_files(folder, [path.relative_to(folder).as_posix() for path in files]),
    )
