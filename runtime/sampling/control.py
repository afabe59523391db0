"""Which ControlNets a request uses, and how strongly at each step."""

from collections.abc import Iterable

from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.schedule import Schedule

PER_CONTROLNET = (
    "control_image",
    "controlnet_conditioning_scale",
    "control_guidance_start",
    "control_guidance_end",
)


def check_controls(options: Options, manifest: Manifest) -> None:
    count = manifest.controlnets
    if options.control_image is None:
        if (
            options.guess_mode
            or options.control_guidance_start
            or options.control_guidance_end not in (None, 1)
        ):
            raise RequestError("guess_mode and control_guidance_start and _end need a control_image")
        return
    if not count:
        raise RequestError("this bundle takes no control_image", fix="build it with --controlnet MODEL")
    for name in PER_CONTROLNET:
        value = getattr(options, name)
        given = len(value) if isinstance(value, list) else 1 if name == "control_image" else count
        if given != count:
            raise RequestError(
                f"this bundle has {count} ControlNet(s), and {name} has {given} value(s)",
                fix="give one for each, in the order of the build; an image of None leaves that one out",
            )
    if options.guess_mode and manifest.has_fused_controlnet:
        raise RequestError("this bundle is too old for guess_mode", fix="build it again")


def control_scales(
    options: Options, scale: float | list[float], used: Iterable[int], schedule: Schedule
) -> dict[int, list[float]]:
    """For each of the `used` ControlNets that acts at all, its scale at each step."""
    scales, steps = {}, schedule.planned_steps
    for index in used:
        own_scale, start, end = (
            value[index] if isinstance(value, list) else default if value is None else value
            for value, default in (
                (scale, 1),
                (options.control_guidance_start, 0),
                (options.control_guidance_end, 1),
            )
        )
        if start >= end:
            raise RequestError("control_guidance_start must be below control_guidance_end")
        acts = [
            start <= step / steps and (step + 1) / steps <= end for step in range(len(schedule.timesteps))
        ]
        if own_scale and any(acts):
            scales[index] = [own_scale * each for each in acts]
    return scales
