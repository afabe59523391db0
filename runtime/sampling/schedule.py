"""A diffusers scheduler, reduced to the numbers that it multiplies tensors by.

Each step of nearly every scheduler is a linear combination of recent latents, model outputs and fresh noise.
Its coefficients are fitted once, by running the scheduler on small random vectors on the host. A step on the
device is then one GEMV, with none of the host synchronisation that several schedulers cause.
A scheduler that is not linear, such as one that clips, is stepped by diffusers itself.
"""

import inspect
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.errors import MissingPackageError, RequestError
from ait_diffusion.runtime.sampling.schedulers import (
    SCHEDULERS,
    AssignedScheduler,
    SchedulerChoice,
    fork,
    step_arguments,
)

LATENTS, NOISE, OUTPUT = range(3)  # What a step sees: the last axis of the coefficients.
NEGLIGIBLE = 3e-7  # Schedulers compute in fp32, so smaller coefficients are their rounding.


@dataclass(frozen=True)
class Schedule:
    timesteps: Tensor  # [steps], in the scheduler's own dtype.
    init_noise_sigma: float
    input_scales: list[float]  # Of the latents, on their way into the UNet.
    add_noise_scales: list[list[float]]  # Only with a strength: of the image and the noise, before each step.
    adds_noise: list[bool]
    # [steps, window, 3]: step i weighs what step j saw by [i, j % window]. None if the steps are not linear.
    coefficients: Tensor | None
    scheduler: Any  # Before its first step.
    planned_steps: int  # With those that `denoising_end` cuts off.


@dataclass(frozen=True)
class StepOptions:
    """The options that decide a request's steps."""

    count: int
    strength: float | None = None  # Keeps that fraction of the steps.
    keep_all_steps: bool = False  # LCM fits them all into the strength instead.
    timesteps: tuple[int, ...] = ()
    sigmas: tuple[float, ...] = ()
    denoising_start: float | None = None  # In place of the strength.
    denoising_end: float | None = None
    eta: float = 0


@lru_cache(maxsize=64)
def plan(choice: SchedulerChoice | AssignedScheduler, steps: StepOptions) -> Schedule:
    others = f"name another scheduler: {', '.join(SCHEDULERS)}"
    try:
        scheduler = choice.make()
        return _probe(scheduler, _set_timesteps(scheduler, steps), steps)
    except ImportError as error:
        package = re.search(r"requires the (\w+) library", str(error))
        raise MissingPackageError(
            f"the {choice.name or 'default'} scheduler needs a package that is not installed",
            cause=str(error).strip().partition(". ")[0],
            fix=f"{f'pip install {package[1]}' if package else 'install it'}, or {others}",
        ) from None
    except (ValueError, IndexError, NotImplementedError, AttributeError, TypeError) as error:
        custom = "timesteps" if steps.timesteps else "sigmas" if steps.sigmas else None
        asked = f"these {custom}" if custom else f"{steps.count} steps"
        raise RequestError(
            f"the {choice.name or 'default'} scheduler cannot run {asked} of this model",
            cause=str(error).strip(),
            fix=f"change {custom or 'num_inference_steps'}, or {others}",
        ) from None


def _set_timesteps(scheduler: Any, steps: StepOptions) -> Tensor:
    """Those from the first that is run."""
    accepted = inspect.signature(scheduler.set_timesteps).parameters
    given: dict[str, Any] = {name: list(x) for name in ("timesteps", "sigmas") if (x := getattr(steps, name))}
    for name, values in given.items():
        if name not in accepted:
            raise ValueError(f"{type(scheduler).__name__} takes no {name}")
        if values != sorted(values, reverse=True):
            raise ValueError("they must start with the highest")
    compresses = steps.keep_all_steps and steps.strength and "strength" in accepted
    scheduler.set_timesteps(
        **(given or {"num_inference_steps": steps.count}),
        **{"strength": steps.strength} if compresses else {},
    )
    # At some counts rounding adds a trailing timestep of -1, where these would index the highest noise level.
    if not hasattr(scheduler, "sigmas") and scheduler.timesteps[-1] < 0:
        scheduler.timesteps = scheduler.timesteps[:-1]
    if steps.strength is None or compresses:
        first = 0
    elif steps.denoising_start:
        left = int((scheduler.timesteps < _cutoff(scheduler, steps.denoising_start)).sum())
        # A second-order scheduler has each timestep but the highest twice, and must start on a first stage.
        first = len(scheduler.timesteps) - left - (scheduler.order == 2 and left % 2 == 0)
    else:
        count = len(scheduler.timesteps) if given else steps.count
        first = (count - int(count * steps.strength)) * scheduler.order
        if not int(count * steps.strength):
            raise ValueError(f"a strength of {steps.strength} leaves none of them")
    if hasattr(scheduler, "set_begin_index"):  # Or it would skip a step if its first timesteps were equal.
        scheduler.set_begin_index(first)
    return scheduler.timesteps[first:]


def _cutoff(scheduler: Any, share: float) -> int:
    return round(scheduler.config.num_train_timesteps - share * scheduler.config.num_train_timesteps)


def _probe(unstepped: Any, planned: Tensor, options: StepOptions) -> Schedule:
    timesteps, from_image = planned, options.strength is not None
    if options.denoising_end and options.denoising_end < 1:
        timesteps = planned[: int((planned >= _cutoff(unstepped, options.denoising_end)).sum())]
    if not len(timesteps):
        raise ValueError("none of them is left between the start and the end")
    scheduler, steps = fork(unstepped, seed=0), len(timesteps)
    size = 6 * steps + 16  # Twice the unknowns, so that a scheduler that is not linear cannot fit.
    probes = torch.randn(steps, 3, size, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    generator, twin = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    arguments = step_arguments(scheduler, generator, options.eta)
    init_noise_sigma = float(scheduler.init_noise_sigma)
    results, input_scales, adds_noise, add_noise_scales = [], [], [], []
    for timestep, probe in zip(timesteps, probes, strict=True):
        if from_image:
            image, noise = torch.eye(2, dtype=torch.float32)[:, None]
            add_noise_scales.append(scheduler.add_noise(image, noise, timestep[None])[0].tolist())
        latents, _, output = probe.view(3, 1, 1, 1, size).clone()
        input_scales.append(float(scheduler.scale_model_input(latents, timestep).norm() / latents.norm()))
        results.append(scheduler.step(output, timestep, latents, **arguments)[0].flatten())
        adds_noise.append(not torch.equal(generator.get_state(), twin.get_state()))
        if adds_noise[-1]:
            probe[NOISE] = torch.randn(size, generator=twin, dtype=torch.float32)
    if not torch.stack(results).isfinite().all():
        raise ValueError(f"the steps of {type(scheduler).__name__} are not finite")
    # A clip can be wide enough to miss the probes, and not real latents.
    accepted = inspect.signature(type(scheduler).__init__).parameters
    clips = any(name in accepted and scheduler.config[name] for name in ("clip_sample", "thresholding"))
    coefficients = None if clips else _fit(probes, torch.stack(results), adds_noise)
    return Schedule(
        timesteps,
        init_noise_sigma,
        input_scales,
        add_noise_scales,
        adds_noise,
        coefficients,
        unstepped,
        len(planned),
    )


def _fit(probes: Tensor, results: Tensor, adds_noise: list[bool]) -> Tensor | None:
    """The coefficients that give `results` from `probes`, by least squares, if there are any."""
    steps, basis, wanted = len(probes), probes.flatten(0, 1).double(), results.double()
    solution = torch.cholesky_solve(basis @ wanted.T, torch.linalg.cholesky(basis @ basis.T)).T
    if (solution @ basis - wanted).norm() > 1e-4 * wanted.norm():
        return None
    dense = solution.view(steps, steps, 3).float()
    dense[:, ~torch.tensor(adds_noise), NOISE] = 0
    step, seen = (dense.abs().amax(2).tril() > NEGLIGIBLE).nonzero(as_tuple=True)
    window = int((step - seen).max()) + 1
    coefficients = dense.new_zeros(steps, window, 3)
    coefficients[step, seen % window] = dense[step, seen]
    return coefficients
