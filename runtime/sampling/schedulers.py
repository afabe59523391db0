"""Which diffusers scheduler a request runs, configured as the family's own pipeline would leave it."""

import copy
import inspect
import json
from dataclasses import dataclass
from typing import Any

from ait_diffusion.runtime.options import SchedulerName, TimestepSpacing
from ait_diffusion.runtime.utils.imports import import_diffusers, lazy_imports

_DPM = {"algorithm_type": "dpmsolver++", "solver_order": 2}
SCHEDULERS: dict[SchedulerName, tuple[str, dict[str, Any]]] = {
    "pndm": ("PNDMScheduler", {"skip_prk_steps": True}),
    "ddim": ("DDIMScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "dpm++2m": ("DPMSolverMultistepScheduler", _DPM | {"use_karras_sigmas": False}),
    "dpm++2m-karras": ("DPMSolverMultistepScheduler", _DPM | {"use_karras_sigmas": True}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "lcm": ("LCMScheduler", {}),
}


@dataclass(frozen=True)
class SchedulerChoice:
    config: str  # The checkpoint's, as JSON.
    fixes: tuple[tuple[str, Any], ...] = ()  # What the family's pipeline overrides in that.
    name: SchedulerName | None = None  # In place of the checkpoint's own.
    timestep_spacing: TimestepSpacing | None = None

    def make(self) -> Any:
        config, settings = json.loads(self.config), dict(self.fixes)
        class_name = config["_class_name"]
        if self.name:
            class_name, own_settings = SCHEDULERS[self.name]
            # As with `from_config(pipe.scheduler.config)`, only stated settings carry over. But DDIM's
            # default of clipping is for models in pixel space, and ruins latents.
            settings = {key: value for key, value in settings.items() if key in config}
            settings |= own_settings | {"clip_sample": False}
        with lazy_imports:
            kind = getattr(import_diffusers(), class_name)
            accepted = inspect.signature(kind.__init__).parameters
            settings = {key: value for key, value in settings.items() if key in accepted}
            if self.timestep_spacing:
                settings["timestep_spacing"] = self.timestep_spacing
            scheduler = kind.from_config(config, **settings)
        if self.timestep_spacing and "timestep_spacing" not in accepted:
            raise ValueError(f"{class_name} has no timestep_spacing")
        return scheduler


def step_arguments(scheduler: Any, generator: Any) -> dict[str, Any]:
    """What diffusers' pipelines pass to `step` by default."""
    accepted = inspect.signature(scheduler.step).parameters
    arguments = {"generator": generator, "eta": 0.0, "return_dict": False}
    return {name: value for name, value in arguments.items() if name in accepted}


def fork(scheduler: Any, seed: int) -> Any:
    """A copy to step, which leaves `scheduler` as it is. `seed` is for one that takes no generator."""
    twin = copy.copy(scheduler)
    vars(twin).update({name: list(value) for name, value in vars(twin).items() if isinstance(value, list)})
    if getattr(twin, "noise_sampler_seed", 0) is None:
        twin.noise_sampler_seed = seed
    return twin
