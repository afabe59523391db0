"""Checkpoint to bundle: check the request and the machine, build and verify it, then publish it."""

import json
import tempfile
from functools import partial
from pathlib import Path

from ait_diffusion.compile import cache
from ait_diffusion.compile.backends.aitemplate.legalize import refuse_unsupported
from ait_diffusion.compile.bundle.adapters import read_adapters
from ait_diffusion.compile.bundle.contents import copy_uncompiled_parts, make_manifest
from ait_diffusion.compile.bundle.publish import check_destination, staged
from ait_diffusion.compile.bundle.up_to_date import build_key, current_bundle
from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.checkpoint.folder import INDEX, find_weights
from ait_diffusion.compile.checkpoint.resolve import resolve
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.models.component import Component
from ait_diffusion.compile.orchestration import preflight
from ait_diffusion.compile.orchestration.progress import Progress
from ait_diffusion.compile.orchestration.steps import Steps
from ait_diffusion.compile.orchestration.worker import Workers
from ait_diffusion.compile.settings import Settings, choose_backend, make_target
from ait_diffusion.compile.target import Target
from ait_diffusion.runtime import families as runtime_families
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.device import host
from ait_diffusion.runtime.errors import CheckpointError, MissingPackageError, RequestError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.schedule import StepOptions, plan

PROCESS_BYTES = 1 << 30  # What torch, diffusers and a compiler take before any weights.


@cache.locked()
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
        ip_adapter=settings.ip_adapter,
        image_encoder=settings.image_encoder,
        prediction_type=settings.prediction_type,
    )
    out = settings.out or paths.bundles() / checkpoint.name
    check_destination(out)
    key = build_key(settings, checkpoint, backend, device)
    if not settings.force and (bundle := current_bundle(out, key)):
        progress.say(f"{out} is up to date")
        return bundle
    checkpoint.check_uncompiled_parts()
    target = make_target(settings, checkpoint, backend)
    _check_scheduler(checkpoint, progress)
    components = list(family_of(checkpoint).components(target).values())
    adapters = read_adapters(settings, components)
    at_once = _check_resources(components, target, out)
    if backend == "aitemplate":  # Its builds are long, so no network starts before all are known to lower.
        refuse_unsupported(*(program for each in components for program in each.programs().values()))
    progress.say(
        f"building {checkpoint.source} with {target.backend} for {target.device} ({target.architecture}): "
        f"width {target.width}, height {target.height}, up to {target.max_batch} images"
    )
    if target.device.type == "cpu" and target.dtype_name == "bfloat16" and not host.has_bf16():
        progress.say("warning: this processor has no bf16 instructions, so float32 would be much faster")
    if not target.device_present:
        progress.say("no GPU is used, so the bundle is untuned, and unverified until it is first loaded")
    with staged(out) as folder:
        copy_uncompiled_parts(checkpoint, target, folder)
        adapters.copy_to(folder)
        workers = Workers(paths.logs() / checkpoint.name, settings.timeout)
        steps = Steps(checkpoint, target, components, folder, at_once, workers, progress)
        manifest = steps.run(partial(make_manifest, checkpoint, target, adapters, folder))
        manifest = manifest.model_copy(update={"build_key": key})
        (folder / paths.MANIFEST).write_text(manifest.model_dump_json(indent=1))
    return Bundle.open(out)


def _check_scheduler(checkpoint: Checkpoint, progress: Progress) -> None:
    config = checkpoint.scheduler_config()
    family = runtime_families.FAMILIES[family_of(checkpoint).name]
    try:
        plan(family.scheduler(json.dumps(config), Options.parse({"prompt": ""})), StepOptions(4))
    except MissingPackageError as error:  # The host that runs the bundle may have it.
        progress.warn("requests here must name a scheduler", error)
    except RequestError as error:
        raise CheckpointError(
            f"the scheduler {config['_class_name']} does not run with this model's settings",
            cause=error.cause,
            fix=f"check {checkpoint.folder / 'scheduler'}, or name another in the model's {INDEX}",
        ) from None


def _check_resources(components: list[Component], target: Target, out: Path) -> int:
    """Refuse a build that cannot fit, and return how many components to build at once."""
    counts = [sum(p.numel() for p in c.meta_model().parameters()) for c in components]
    # The reference module in fp32, and its folded copy.
    needs = [count * (4 + target.dtype.itemsize) + PROCESS_BYTES for count in counts]
    checks = preflight.run_checks(
        str(target.build_device),
        backend=target.backend,
        memory_bytes=max(needs),
        device_bytes=max(needs),
        disk={
            out: int(sum(counts) * target.dtype.itemsize * 1.2) + _uncompiled_bytes(components[0].checkpoint),
            paths.home(): 200 << 20,
            Path(tempfile.gettempdir()): 1 << 30,  # Precompiled headers.
        },
    )
    preflight.require(check for check in checks if check.name not in preflight.TOOLS)
    # A build for a GPU runs many compilers for each component.
    is_tight = preflight.available_memory() < sum(needs) * (1 if target.device.type == "cpu" else 2)
    return 1 if is_tight else min(len(components), target.jobs)


def _uncompiled_bytes(checkpoint: Checkpoint) -> int:
    files = checkpoint.weight_files("safety_checker") if checkpoint.has("safety_checker") else []
    files += find_weights(checkpoint.ip_adapter.encoder) if checkpoint.ip_adapter else []
    return sum(file.stat().st_size for file in files)
