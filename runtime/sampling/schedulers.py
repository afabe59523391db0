"""Which diffusers scheduler a request runs, configured as the family's own pipeline would leave it."""

import copy
import inspect
import json
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch

from ait_diffusion.runtime.options import Options, SchedulerName
from ait_diffusion.runtime.utils.imports import import_diffusers, lazy_imports

_MULTISTEP, _SINGLESTEP = "DPMSolverMultistepScheduler", "DPMSolverSinglestepScheduler"
_SDE = {"algorithm_type": "sde-dpmsolver++", "solver_order": 2}
_WITH_KARRAS_FORM: dict[str, tuple[str, dict[str, Any]]] = {
    "heun": ("HeunDiscreteScheduler", {}),
    "lms": ("LMSDiscreteScheduler", {}),
    "dpm2": ("KDPM2DiscreteScheduler", {}),
    "dpm2-a": ("KDPM2AncestralDiscreteScheduler", {}),
    "dpm++2m": (_MULTISTEP, {"algorithm_type": "dpmsolver++", "solver_order": 2}),
    "dpm++2m-sde": (_MULTISTEP, _SDE),
    "dpm++3m-sde": (_MULTISTEP, _SDE | {"solver_order": 3}),
    "dpm++sde": (_SINGLESTEP, _SDE | {"lower_order_final": True}),
}
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "pndm": ("PNDMScheduler", {"skip_prk_steps": True}),
    "ddim": ("DDIMScheduler", {}),
    "ddpm": ("DDPMScheduler", {}),
    "deis": ("DEISMultistepScheduler", {}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "lcm": ("LCMScheduler", {}),
    "tcd": ("TCDScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-karras": ("EulerDiscreteScheduler", {"use_karras_sigmas": True}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
} | {
    name + suffix: (kind, settings | {"use_karras_sigmas": bool(suffix)})
    for name, (kind, settings) in _WITH_KARRAS_FORM.items()
    for suffix in ("", "-karras")
}
Settings = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class SchedulerChoice:
    config: str  # The checkpoint's, as JSON.
    fixes: Settings = ()  # What the family's pipeline overrides in that.
    name: SchedulerName | None = None  # In place of the checkpoint's own.
    overrides: Settings = ()  # What the request sets.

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
            settings = {key: value for key, value in settings.items() if key in _parameters(kind)}
            return _configure(kind, config, settings, self.overrides)


@dataclass(frozen=True)
class AssignedScheduler:
    """A scheduler that a program assigned to the pipeline, as it is at the moment of a request."""

    state: tuple[object, ...]  # Schedulers are equal if this is.
    scheduler: Any = field(compare=False)
    overrides: Settings = ()

    @classmethod
    def of(cls, scheduler: Any, overrides: Settings = ()) -> "AssignedScheduler":
        """Its noise levels count too, since programs rescale them in place, and a subclass's own settings."""
        twin = copy.copy(scheduler)
        tensors = {name: x for name, x in vars(twin).items() if isinstance(x, torch.Tensor)}
        vars(twin).update({name: x.to("cpu", copy=True) for name, x in tensors.items()})
        levels = [
            vars(twin)[name].numpy().tobytes() for name in ("betas", "alphas_cumprod") if name in tensors
        ]
        scalars = [pair for pair in vars(twin).items() if isinstance(pair[1], int | float | str)]
        return cls((type(twin), twin.to_json_string(), *levels, *scalars), twin, overrides)

    @property
    def name(self) -> str:
        return type(self.scheduler).__name__

    def make(self) -> Any:
        if self.overrides:
            return _configure(type(self.scheduler), self.scheduler.config, {}, self.overrides)
        return fork(self.scheduler)


def stated_config(scheduler: Any) -> str:
    """As JSON, and without its class's defaults, which diffusers does not carry over to another scheduler."""
    config, defaults = json.loads(scheduler.to_json_string()), scheduler.config.get("_use_default_values", ())
    return json.dumps({name: value for name, value in config.items() if name not in defaults})


def scheduler_overrides(options: Options) -> Settings:
    return tuple(
        options.model_dump(include={"timestep_spacing", "rescale_betas_zero_snr"}, exclude_none=True).items()
    )


def _parameters(kind: type) -> Container[str]:
    return inspect.signature(kind).parameters


def _configure(kind: Any, config: Any, settings: dict[str, Any], overrides: Settings) -> Any:
    if kind.__name__ == _SINGLESTEP:  # Its steps are always trailing.
        overrides = tuple(pair for pair in overrides if pair != ("timestep_spacing", "trailing"))
    scheduler = kind.from_config(config, **settings | dict(overrides))
    if unknown := [name for name, _ in overrides if name not in _parameters(kind)]:
        raise ValueError(f"{kind.__name__} has no {unknown[0]}")
    return scheduler


def step_arguments(scheduler: Any, generator: Any, eta: float) -> dict[str, Any]:
    """What diffusers' pipelines pass to `step`."""
    accepted = inspect.signature(scheduler.step).parameters
    arguments = {"generator": generator, "eta": eta, "return_dict": False}
    return {name: value for name, value in arguments.items() if name in accepted}


def fork(scheduler: Any, seed: int | None = None) -> Any:
    """A copy to step, which leaves `scheduler` as it is. `seed` is for one that takes no generator."""
    twin = copy.copy(scheduler)
    vars(twin).update({name: list(value) for name, value in vars(twin).items() if isinstance(value, list)})
    if getattr(twin, "noise_sampler_seed", 0) is None:
        twin.noise_sampler_seed = seed
    return twin
