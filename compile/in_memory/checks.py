"""What a program can do to a pipeline that would change its pictures, and that a build would lose."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from ait_diffusion.runtime.errors import UnsupportedError

_PIPELINES = r"(StableDiffusion(XL)?(ControlNet)?(Img2Img|Inpaint)?|LatentConsistencyModel(Img2Img)?)Pipeline"
# Each of these computes plain attention.
_PROCESSORS = r"(Fused|XFormers|Sliced|IPAdapter|IPAdapterXFormers)?AttnProcessor(2_0)?"
_LIBRARIES = ("torch.", "diffusers.", "transformers.", "peft.")


def check_pipeline(pipe: Any, networks: dict[str, nn.Module]) -> None:
    if problem := next(_problems(pipe, networks), None):
        raise UnsupportedError(
            "this pipeline cannot be compiled",
            cause=problem,
            fix="undo that before compile_pipeline, or keep using diffusers for it",
        )


def _problems(pipe: Any, networks: dict[str, nn.Module]) -> Iterator[str]:
    owner = next(kind for kind in type(pipe).__mro__ if "__call__" in vars(kind))
    if not (re.fullmatch(_PIPELINES, owner.__name__) and owner.__module__.startswith("diffusers.pipelines")):
        yield f"a {owner.__name__} has a denoising loop of its own"
    if getattr(pipe.vae, "use_tiling", False):
        yield "its VAE decodes in tiles, which changes the picture"
    for part, network in networks.items():
        if not isinstance(network, nn.Module):
            yield f"its {part} is a {type(network).__name__}, where only a network or None can be built"
        for tensor in network.parameters():
            if tensor.is_meta or not tensor.is_floating_point():
                yield f"its {part} is {'offloaded layer by layer' if tensor.is_meta else 'quantized'}"
        for name, layer in network.named_modules(prefix=part):
            if change := _change(layer):
                yield f"{name} {change}"


def _change(layer: nn.Module) -> str | None:
    processor = getattr(layer, "processor", None)
    if processor is not None and not re.fullmatch(_PROCESSORS, type(processor).__name__):
        return f"has the attention processor {type(processor).__name__}"
    if all(getattr(layer, name, None) for name in ("s1", "s2", "b1", "b2")):
        return "has FreeU enabled"
    if getattr(layer, "padding_mode", "zeros") != "zeros":
        return f"has {layer.padding_mode} padding"
    if not type(layer).__module__.startswith(_LIBRARIES):
        return f"is a {type(layer).__name__}"
    # Offloading wraps `forward` too, and transformers hooks its layers to collect their outputs.
    functions = [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
    functions += [vars(layer)[name] for name in ("forward", "_conv_forward") if name in vars(layer)]
    homes = [getattr(getattr(each, "func", each), "__module__", None) or "" for each in functions]
    if not all(home.startswith((*_LIBRARIES, "accelerate.")) for home in homes):
        return "has a hook, or a forward method of the program's"
    return None
