"""A diffusers scheduler, reduced to the numbers that it multiplies tensors by.

Each step of these schedulers is a linear combination of recent latents, model outputs and fresh noise. Its
coefficients are fitted once, by running the scheduler on small random vectors on the host. A step on the
device is then one GEMV, with none of the host synchronisation that several schedulers cause.
"""

import inspect
import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.options import SchedulerName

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
LATENTS, NOISE, OUTPUT = range(3)  # What a step sees: the last axis of the coefficients.
NEGLIGIBLE = 3e-7  # Schedulers compute in fp32, so smaller coefficients are their rounding.


@dataclass(frozen=True)
class Schedule:
    timesteps: Tensor  # [steps], fp32
    init_noise_sigma: float
    input_scales: list[float]  # Of the latents, on their way into the UNet.
    adds_noise: list[bool]
    coefficients: Tensor  # [steps, window, 3]: step i weighs what step j saw by [i, j % window].
    add_noise_scales: list[list[float]]  # Only with a strength: of the image and the noise, before each step.

    @property
    def window(self) -> int:
        """How many steps, the current one included, a step reads."""
        return self.coefficients.shape[1]


def make_scheduler(config: dict[str, Any], name: SchedulerName | None) -> Any:
    import diffusers

    # StableDiffusionPipeline makes the same two corrections to old configurations.
    corrections = {"steps_offset": 1, "clip_sample": False}
    own = getattr(diffusers, config["_class_name"]).from_config(config | corrections)
    if name is None:
        return own
    class_name, settings = SCHEDULERS[name]
    other = getattr(diffusers, class_name)
    accepted = inspect.signature(other.__init__).parameters
    return other.from_config(
        own.config, **{k: v for k, v in (settings | corrections).items() if k in accepted}
    )


@lru_cache(maxsize=64)
def plan(
    config: str,
    name: SchedulerName | None,
    steps: int,
    strength: float | None = None,
    *,
    keep_all_steps: bool = False,
) -> Schedule:
    """The schedule of the named scheduler, or of the checkpoint's own, whose JSON is `config`.

    A `strength` keeps that fraction of the steps. With `keep_all_steps`, LCM fits all its steps into it.
    """
    try:
        scheduler = make_scheduler(json.loads(config), name)
        if strength is None:
            scheduler.set_timesteps(steps)
            return _fit(scheduler, scheduler.timesteps, False)
        if keep_all_steps and "strength" in inspect.signature(scheduler.set_timesteps).parameters:
            scheduler.set_timesteps(steps, strength=strength)
            return _fit(scheduler, scheduler.timesteps, True)
        if not int(steps * strength):
            raise ValueError(f"a strength of {strength} leaves none of them")
        scheduler.set_timesteps(steps)
        first = (steps - int(steps * strength)) * scheduler.order
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(first)
        return _fit(scheduler, scheduler.timesteps[first:], True)
    except (ValueError, IndexError, ImportError, NotImplementedError) as error:
        raise RequestError(
            f"the {name or 'default'} scheduler cannot run {steps} steps of this model",
            cause=str(error).strip(),
            fix=f"change num_inference_steps, or name another scheduler: {', '.join(SCHEDULERS)}",
        ) from None


def _fit(scheduler: Any, timesteps: Tensor, from_image: bool) -> Schedule:
    steps = len(timesteps)
    size = 6 * steps + 16  # Twice the unknowns, so that a scheduler that is not linear cannot fit.
    probes = torch.randn(steps, 3, size, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    generator, twin = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    extra = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
    init_noise_sigma = float(scheduler.init_noise_sigma)
    results, input_scales, adds_noise, add_noise_scales = [], [], [], []
    for timestep, probe in zip(timesteps, probes, strict=True):
        if from_image:
            image, noise = torch.eye(2, dtype=torch.float32)[:, None]
            add_noise_scales.append(scheduler.add_noise(image, noise, timestep[None])[0].tolist())
        latents, _, output = probe.view(3, 1, 1, 1, size).clone()
        input_scales.append(float(scheduler.scale_model_input(latents, timestep).norm() / latents.norm()))
        results.append(scheduler.step(output, timestep, latents, **extra, return_dict=False)[0].flatten())
        adds_noise.append(not torch.equal(generator.get_state(), twin.get_state()))
        if adds_noise[-1]:
            probe[NOISE] = torch.randn(size, generator=twin, dtype=torch.float32)

    basis, wanted = probes.flatten(0, 1).double(), torch.stack(results).double()
    solution = torch.cholesky_solve(basis @ wanted.T, torch.linalg.cholesky(basis @ basis.T)).T
    if not (solution @ basis - wanted).norm() <= 1e-4 * wanted.norm():
        raise ValueError(f"the steps of {type(scheduler).__name__} are not finite weighted sums")
    dense = solution.view(steps, steps, 3).float()
    dense[:, ~torch.tensor(adds_noise), NOISE] = 0
    step, seen = (dense.abs().amax(2).tril() > NEGLIGIBLE).nonzero(as_tuple=True)
    window = int((step - seen).max()) + 1
    coefficients = dense.new_zeros(steps, window, 3)
    coefficients[step, seen % window] = dense[step, seen]
    return Schedule(
        timesteps.float(), init_noise_sigma, input_scales, adds_noise, coefficients, add_noise_scales
    )
