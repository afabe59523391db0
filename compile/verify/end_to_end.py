"""The last check of a build: a few guided steps and a decode in the real runtime, against diffusers'."""

import gc
import json
import math
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.example_inputs import example_images
from ait_diffusion.compile.orchestration.device_lock import device_lock
from ait_diffusion.compile.orchestration.progress import Report
from ait_diffusion.compile.verify.reference import (
    NOT_FINITE_FIX,
    emulate_precision,
    exact_fp32,
    reference_arguments,
    reference_pipeline,
)
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.manifest import EndToEndReference, Manifest, Verification
from ait_diffusion.runtime.errors import BuildError, CodegenError
from ait_diffusion.runtime.families import family_of
from ait_diffusion.runtime.options import Options, SchedulerName
from ait_diffusion.runtime.pipeline import Pipeline
from ait_diffusion.runtime.verify.end_to_end import EndToEndCase, Generated, worst_image_error

# On a GPU the first step captures a graph, and the others replay it. The second also reads the history.
STEPS = 3
SCHEDULER: SchedulerName = "dpm++2m"
FP32_BOUND = 1e-3
FP16_FACTOR = (
    4  # Times the error of the reference pipeline with every layer rounded to the bundle's precision.
)
DECODE_BYTES = 8192  # About what the reference VAE needs for each pixel, in fp32.


def check_end_to_end(
    checkpoint: Checkpoint, bundle: Bundle, device: torch.device, report: Report
) -> list[Verification]:
    """Raise if an image is out of bounds."""
    # The safety checker could blank an image, and a textual inversion could take a word of a prompt.
    plain = bundle.manifest.model_copy(update={"safety_checker": False, "inversions": {}, "verified": True})
    report("drawing with diffusers")
    cases = make_cases(checkpoint, plain, device)
    gc.collect()  # The reference pipeline's memory is needed for ours.
    torch.cuda.empty_cache()
    report("drawing with the bundle")
    with Pipeline(Bundle(bundle.path, plain), device) as pipe:
        pipe.set_progress_bar_config(disable=True)
        results = [case.run(pipe) for case in cases]
    for result in results:
        if not result.passed:
            raise CodegenError(
                f"the picture does not match the stock pipeline's at {result.where}",
                cause=f"its relative error is {result.error:.2e}, and the bound is {result.bound:.2e}",
                fix="each module matches on its own, so report this, with the name of the device",
            )
    return results


def check_end_to_end_exclusively(
    checkpoint: Checkpoint, bundle: Bundle, device: torch.device, report: Report
) -> list[Verification]:
    """For a build, which shares the device with other builds."""
    with device_lock(device):
        return check_end_to_end(checkpoint, bundle, device, report)


def store_reference_images(checkpoint: Checkpoint, bundle: Bundle, report: Report) -> list[EndToEndReference]:
    """Keep diffusers' images in the bundle, for the first GPU that loads it."""
    report("drawing with diffusers")
    cases = make_cases(checkpoint, bundle.manifest, torch.device("cpu"))
    return [case.save(bundle.path, f"picture-reference-{n}.safetensors") for n, case in enumerate(cases)]


def make_cases(checkpoint: Checkpoint, manifest: Manifest, device: torch.device) -> list[EndToEndCase]:
    batches = _batches(manifest, at_native_size=device.type == "cuda")
    sizes = [(batch[0]["width"], batch[0]["height"]) for batch in batches]
    images = [example_images(manifest, *size) for size in sizes]
    reference = _Reference(checkpoint, manifest, device, max(map(math.prod, sizes)))
    expected, bound = list(map(reference.generate, batches, images)), FP32_BOUND
    if manifest.dtype != "float32":
        reference.round_to_bundle_precision()
        errors = list(map(worst_image_error, map(reference.generate, batches, images), expected))
        if not all(map(math.isfinite, errors)):
            raise BuildError(
                f"the picture is not finite in {manifest.dtype}, even from the stock pipeline",
                fix=f"{NOT_FINITE_FIX}; another --vae may help",
            )
        bound = max(bound, FP16_FACTOR * max(errors))
    inputs = [{name: torch.from_numpy(np.array(image)) for name, image in each.items()} for each in images]
    return [EndToEndCase(*case, bound) for case in zip(batches, inputs, expected, strict=True)]


def _batches(manifest: Manifest, at_native_size: bool) -> list[list[dict[str, Any]]]:
    """One image, a batch at another size, and the first shape again with another prompt."""
    width, height = manifest.width, manifest.height
    smallest = {"width": width.min, "height": height.min}
    first = {"width": width.native, "height": height.native} if at_native_size else smallest
    second = smallest | {"width": min(width.min + width.multiple, width.max)}
    shared: dict[str, Any] = {"num_inference_steps": STEPS, "scheduler": SCHEDULER, "guidance_scale": 5.0}
    if "inpaint" in manifest.modules["unet"].inputs:
        shared["strength"] = 1.0
    return [
        [shared | first | {"prompt": "a red circle on blue", "seed": 0}],
        [
            shared | second | {"prompt": "a lighthouse", "seed": 1},
            shared | second | {"prompt": "two dogs", "negative_prompt": "fog", "seed": 2},
        ],
        [shared | first | {"prompt": "a green square on white", "seed": 3}],
    ]


class _NoiseAsInTheBundle(TorchFunctionMode):
    """A generator's samples depend on their dtype, so an fp32 pipeline would start from other noise.

    The latents' noise is sampled first. An inpainting model then samples the VAE's distribution.
    """

    def __init__(self, dtype: torch.dtype, vae_noise_dtype: torch.dtype) -> None:
        self._dtypes = chain([dtype], repeat(vae_noise_dtype))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.randn:
            return function(*args, **kwargs | {"dtype": next(self._dtypes)}).float()
        return function(*args, **kwargs or {})


class _Reference:
    """diffusers' pipeline in fp32."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, device: torch.device, pixels: int) -> None:
        self._dtype = getattr(torch, manifest.dtype)
        self._vae_dtype = getattr(torch, manifest.modules["vae"].inputs["latents"].dtype)
        self._vae_noise_dtype = family_of(manifest).vae_noise_dtype(self._dtype)
        parts = tuple(part for part in checkpoint.parts if part != "safety_checker")
        options = Options.parse({"prompt": "", "scheduler": SCHEDULER})
        choice = family_of(manifest).scheduler(json.dumps(checkpoint.scheduler_config()), options)
        self._pipe = reference_pipeline(
            replace(checkpoint, parts=parts), torch.float32, scheduler=choice.make()
        )
        self._pipe.scheduler = choice.make()  # As it was before the pipeline's own fixes.
        self._networks = [part for part in self._pipe.components.values() if isinstance(part, nn.Module)]
        weight_bytes = sum(weight.nbytes for network in self._networks for weight in network.parameters())
        needed = weight_bytes + DECODE_BYTES * pixels
        if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < needed:
            self._pipe.enable_model_cpu_offload(device=device)
        else:
            self._pipe.to(device)

    def round_to_bundle_precision(self) -> None:
        for network in self._networks:
            emulate_precision(network, self._vae_dtype if network is self._pipe.vae else self._dtype)

    def generate(self, batch: list[dict[str, Any]], images: dict[str, Any]) -> Generated:
        """One image at a time, so that our batch is held against lone images."""
        results: dict[str, list[Tensor]] = {"images": [], "latents": []}

        def keep_latents(_: object, step: int, __: object, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            if step == STEPS - 1:
                results["latents"].append(tensors["latents"])
            return tensors

        for options in batch:
            arguments = reference_arguments(options | images) | {"callback_on_step_end": keep_latents}
            del arguments["scheduler"]
            with exact_fp32(), _NoiseAsInTheBundle(self._dtype, self._vae_noise_dtype):
                results["images"].append(self._pipe(**arguments, output_type="pt").images)
        return {name: torch.cat([x.cpu() for x in each]).movedim(1, -1) for name, each in results.items()}
