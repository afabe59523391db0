"""The reference: diffusers' own networks and pipeline, which builds are verified and timed against."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.checkpoint.resolve import resolve
from ait_diffusion.compile.families import family_of
from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.options import Task

NOT_FINITE_FIX = "check that the checkpoint works in diffusers; if it overflows float16, add --dtype bfloat16"


def checkpoint_of(
    manifest: Manifest, model: str | None = None, *, safety_checker: bool = False
) -> Checkpoint:
    """What a bundle was built from, or `model` in place of that, with the build's changes to it."""
    revision = None if model else manifest.revision
    changes: dict[str, Any] = {k: v for k, v in manifest.changes.items() if not k.startswith("controlnet")}
    changes["controlnet"] = [
        given for name, given in manifest.changes.items() if name.startswith("controlnet")
    ]
    return resolve(model or manifest.source, revision=revision, safety_checker=safety_checker, **changes)


@contextmanager
def exact_fp32() -> Iterator[None]:
    """cuDNN rounds fp32 to TF32 by default, which is no more exact than fp16."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        yield


def emulate_precision(model: nn.Module, dtype: torch.dtype) -> None:
    """Round the weights and each layer's result to `dtype`, but go on computing in fp32."""

    def round_output(_: object, __: object, output: Any) -> Any:
        return output.to(dtype).to(output.dtype) if isinstance(output, Tensor) else output

    for precision in (dtype, torch.float32):
        nn.Module.to(model, precision)
    for layer in model.modules():
        layer.register_forward_hook(round_output)


def reference_pipeline(
    checkpoint: Checkpoint, dtype: torch.dtype, task: Task = "txt2img", **parts: Any
) -> Any:
    """The pipeline that runs the same networks in a step as the bundle does, given `example_images`."""
    name = family_of(checkpoint).reference_pipeline_class("inpaint" if checkpoint.is_inpainting else task)
    pipe = replace(checkpoint, pipeline_class=name).pipeline(dtype, **parts)
    if checkpoint.ip_adapter:
        checkpoint.ip_adapter.load_into(pipe)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def reference_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Our options for one prompt, as `reference_pipeline` takes them."""
    arguments = dict(options)
    first = arguments.pop("seed")
    seeds = range(first, first + arguments.get("num_images_per_prompt", 1))
    arguments["generator"] = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
    if "control_image" in arguments and "image" not in arguments:
        arguments["image"] = arguments.pop("control_image")
    elif "image" in arguments and not arguments.keys() & {"mask_image", "control_image"}:
        del arguments["width"], arguments["height"]  # That pipeline takes the image's size.
    return arguments
