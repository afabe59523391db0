"""A served model, as the HTTP application sees it."""

from collections.abc import Callable
from typing import Any, Protocol, get_args

from ait_diffusion.handlers.protocol import ServedOptions, Ticket
from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.options import Options, SchedulerName, Task


class Model(Protocol):
    def submit(self, options: ServedOptions, on_progress: Callable[[Ticket], object] | None = None) -> Ticket:
        """Return at once. Every failure, a refusal too, arrives through the ticket."""

    def is_ready(self) -> bool:
        """Whether a worker can draw now."""

    def describe(self) -> dict[str, Any] | None:
        """What `describe_model` says, or None before the first load."""


def describe_model(manifest: Manifest) -> dict[str, Any]:
    """The options that a bundle supports."""
    from ait_diffusion.runtime.families import family_of  # Needs torch, which a server's process does not.

    defaults = family_of(manifest).resolve_defaults(Options(prompt=""))
    extents = {"width": manifest.width, "height": manifest.height}
    return {
        **{name: {"min": e.min, "max": e.max, "default": e.native} for name, e in extents.items()},
        "tasks": list(get_args(Task)) if "vae_encoder" in manifest.modules else ["txt2img"],
        "controlnets": manifest.controlnets,
        "ip_adapter": manifest.ip_adapter is not None,
        "loras": sorted(manifest.loras),
        "schedulers": list(get_args(SchedulerName)),
        "defaults": {name: getattr(defaults, name) for name in ("num_inference_steps", "guidance_scale")},
    }
