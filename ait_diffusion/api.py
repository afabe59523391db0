"""`compile_pipeline`: one line that turns a diffusers pipeline into a compiled one."""

import copy
import inspect
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import click

from ait_diffusion.cli.compile import command
from ait_diffusion.compile import cache
from ait_diffusion.compile.build import build
from ait_diffusion.compile.in_memory.checks import check_pipeline
from ait_diffusion.compile.in_memory.export import export, ip_processors, networks_of
from ait_diffusion.compile.in_memory.peft_layers import held_loras
from ait_diffusion.compile.orchestration.progress import Progress
from ait_diffusion.compile.settings import Settings
from ait_diffusion.runtime.adapters.ip_adapter import ADAPTER_FILE
from ait_diffusion.runtime.adapters.lora_file import lora_file
from ait_diffusion.runtime.adapters.lora_tags import lora_name
from ait_diffusion.runtime.drop_in.arguments import CallStyle
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.pipeline import Pipeline


@cache.locked()  # From before the export, which is in the cache too.
def compile_pipeline(model: Any, **options: Any) -> Pipeline:
    """Build a bundle, unless it is up to date, and load it.

    `model` is a diffusers pipeline, which is left as it is, or anything that `compile.py --model` takes.
    `options` are that command's: a range is a pair, as in `width=(256, 1024)`, and a repeated option a list.
    """
    if isinstance(model, str | os.PathLike):
        return _build_and_load(_settings({"model": model} | options))
    if not hasattr(model, "components"):
        raise RequestError(
            f"compile_pipeline takes a diffusers pipeline, a name or a path, not {type(model).__name__}"
        )
    settings, networks = _settings({"model": "in memory"} | options), networks_of(model)
    check_pipeline(model, networks)
    loras = held_loras(networks).by_name
    # A bundle that is given a place is meant to be used on its own, so it gets all that the pipeline has.
    kept = {lora_name(name): lora.tensors for name, lora in loras.items()} if settings.out else {}
    folder = export(
        model, networks, {lora_file(name): x for name, x in kept.items()}, by_scheduler=bool(settings.out)
    )
    dtype, device = str(model.unet.dtype).removeprefix("torch."), model._execution_device
    settings = replace(
        settings,
        model=str(folder),
        device=settings.device or (str(device) if device.type == "cuda" and not settings.arch else None),
        dtype=settings.dtype or (dtype if dtype == "bfloat16" else None),
        loras={name: folder / lora_file(name) for name in kept} | settings.loras,
        ip_adapter=settings.ip_adapter
        or (str(folder / ADAPTER_FILE) if ip_processors(networks["unet"]) else None),
    )
    pipe = _build_and_load(settings)
    carry_over(model, pipe)
    if settings.prediction_type:
        pipe.scheduler.register_to_config(prediction_type=settings.prediction_type)
    return pipe


def _settings(options: Mapping[str, Any]) -> Settings:
    """Through the command's own parser, so that both take the same."""
    parameters = {each.opts[0].removeprefix("--").replace("-", "_"): each for each in command.params}
    values: dict[str, Any] = {}
    for name, value in options.items():
        if name not in parameters:
            raise RequestError(
                f"compile_pipeline takes no {name}", fix=f"its options are {', '.join(parameters)}"
            )
        if isinstance(value, Mapping):
            value = [f"{label}={path}" for label, path in value.items()]
        elif name in ("width", "height") and isinstance(value, tuple | list):
            value = ":".join(map(str, value))
        elif name == "dtype" and value:
            value = str(value).removeprefix("torch.")
        if value is not None:
            is_lone = parameters[name].multiple and not isinstance(value, tuple | list)
            values[str(parameters[name].name)] = [value] if is_lone else value
    try:
        return Settings(**command.make_context("compile_pipeline", [], default_map=values).params)
    except click.BadParameter as error:
        raise RequestError(error.format_message()) from None


def _build_and_load(settings: Settings) -> Pipeline:
    with Progress() as progress:
        bundle = build(settings, progress)
    return Pipeline(bundle, settings.device)


def carry_over(original: Any, pipe: Pipeline) -> None:
    """What is no part of a bundle: how the pipeline is called, and the state that it is in."""
    networks = networks_of(original)
    unet, loras = networks["unet"], held_loras(networks)
    parameters = inspect.signature(original.__call__).parameters
    pipe.imitate(
        CallStyle(
            positional=tuple(
                name for name, each in parameters.items() if each.kind == each.POSITIONAL_OR_KEYWORD
            ),
            image_is_control="controlnet_conditioning_scale" in parameters
            and "control_image" not in parameters,
            inpaints_at_native_size="mask_image" in parameters and "control_image" not in parameters,
        ),
        noise_dtype=original.unet.dtype,
        ip_adapter_scales=[processor.scale[0] for processor in ip_processors(unet)],
        has_baked_loras=loras.has_fused,
    )
    pipe.scheduler = copy.deepcopy(original.scheduler)
    for name, lora in loras.by_name.items():
        pipe.load_lora_weights(lora.tensors, name)
    if loras.by_name:
        for names in (list(loras.by_name), [name for name, lora in loras.by_name.items() if lora.is_active]):
            pipe.set_adapters(names, [loras.by_name[name].weight for name in names])
    if not loras.is_enabled:
        pipe.disable_lora()
    if bar := getattr(original, "_progress_bar_config", None):
        pipe.set_progress_bar_config(**bar)
    if getattr(original, "watermark", None) is not None:
        warnings.warn("a compiled pipeline adds no watermark", stacklevel=3)
