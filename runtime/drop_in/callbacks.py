"""Step callbacks, which see the call's whole batch in diffusers' layout, and can change it or stop it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.errors import RequestError, UnsupportedError
from ait_diffusion.runtime.sampling.request import Job, Request
from ait_diffusion.runtime.sampling.schedule import OUTPUT

# What a callback can change beside the latents, and where a request has it.
EMBEDDINGS = {"prompt_embeds": "text", "add_text_embeds": "pooled", "add_time_ids": "time_ids"}
# diffusers has a callback change these only to drop their negative rows, which happens here by itself.
ROW_COPIES = ("image", "control_image", "mask", "masked_image_latents")


@dataclass
class CallState:
    """What diffusers keeps on the pipeline while it runs."""

    guidance_scale: float = 0
    do_classifier_free_guidance: bool = False
    num_timesteps: int = 0
    scheduler: Any = None
    interrupt: bool = False


class StepCallbacks:
    def __init__(self, device: Device, dtype: torch.dtype, is_sdxl: bool, arguments: dict[str, Any]) -> None:
        """It takes its own out of `arguments`."""
        self._device, self._dtype = device, dtype
        self._on_step_end: Callable[..., Any] | None = arguments.pop("callback_on_step_end", None)
        self._legacy: Callable[..., Any] | None = arguments.pop("callback", None)
        self._legacy_steps = arguments.pop("callback_steps", None) or 1
        names = arguments.pop("callback_on_step_end_tensor_inputs", None)
        self._names = list(
            getattr(self._on_step_end, "tensor_inputs", ["latents"] if names is None else names)
        )
        offered = ["latents", *(EMBEDDINGS if is_sdxl else ["prompt_embeds", "negative_prompt_embeds"])]
        if unknown := [name for name in self._names if name not in offered]:
            raise UnsupportedError(
                f"a callback cannot have {unknown[0]}",
                cause="it follows guidance being switched off by itself" if unknown[0] in ROW_COPIES else "",
                fix=f"leave it out; callback_on_step_end_tensor_inputs takes {', '.join(offered)}",
            )

    def __bool__(self) -> bool:
        return bool(self._on_step_end or self._legacy)

    def run(self, pipe: object, state: CallState, jobs: Sequence[Job]) -> None:
        """After a step of all the call's jobs."""
        step, schedule = jobs[0].step - 1, jobs[0].request.schedule
        timestep = schedule.timesteps[step]
        if self._on_step_end:
            before = {name: self._read(name, jobs) for name in self._names}
            given = {name: None if x is None else self._for_program(x) for name, x in before.items()}
            returned = self._on_step_end(pipe, step, timestep, dict(given))
            if not isinstance(returned, Mapping):
                raise RequestError("callback_on_step_end must return its dictionary of tensors")
            after = {name: returned.get(name, given.get(name)) for name in ("latents", *EMBEDDINGS)}
            changed = {
                name: value.detach().cpu()
                for name, value in after.items()
                if value is not None and not _is_same(value, before.get(name))
            }
            self._apply(changed, state, jobs)
        # diffusers calls this one as it moves its progress bar: not within a step, nor while warming up.
        order, params = schedule.scheduler.order, jobs[0].request.params
        warm_up = max(len(schedule.scheduler.timesteps) - params.num_inference_steps * order, 0)
        is_due = jobs[0].done or (step >= warm_up * (params.strength is None) and (step + 1) % order == 0)
        if self._legacy and is_due and step % self._legacy_steps == 0:
            self._legacy(step // order, timestep, self._for_program(self._latents(jobs)))

    def _for_program(self, tensor: Tensor) -> Tensor:
        """By way of the host, since the program's stream is not ours."""
        return tensor.to(self._device.torch_device, copy=True)

    def _latents(self, jobs: Sequence[Job]) -> Tensor:
        latents = torch.stack(self._device.download(*(job.latents for job in jobs)))
        return latents.permute(0, 3, 1, 2).to(self._dtype, memory_format=torch.contiguous_format)

    def _read(self, name: str, jobs: Sequence[Job]) -> Tensor | None:
        """On the host. As in diffusers, the negative rows of all the images come first."""
        if name == "latents":
            return self._latents(jobs)
        held = [_embeddings(job.request)[EMBEDDINGS.get(name, "text")] for job in jobs]
        rows = torch.stack(self._device.download(*held), 1)
        if name == "negative_prompt_embeds":
            return rows[0] if len(rows) == 2 else None
        return rows.flatten(0, 1)

    def _apply(self, changed: dict[str, Tensor], state: CallState, jobs: Sequence[Job]) -> None:
        request = jobs[0].request
        if (latents := changed.pop("latents", None)) is not None:
            height, width, channels = jobs[0].latents.shape
            _check_shape("latents", latents, (len(jobs), channels, height, width))
            with self._device.use():
                for job, own in zip(jobs, latents.permute(0, 2, 3, 1).float(), strict=True):
                    job.latents = self._device.upload(own.clone(memory_format=torch.contiguous_format))
        cfg_batch = 2 if state.do_classifier_free_guidance else 1
        if not changed and (state.guidance_scale, cfg_batch) == (
            request.params.guidance_scale,
            request.cfg_batch,
        ):
            return
        for name, value in changed.items():
            if (held := _embeddings(request).get(EMBEDDINGS[name])) is None:
                raise RequestError(f"the callback returned {name}, which this model does not take")
            _check_shape(name, value, (cfg_batch * len(jobs), *held.shape[1:]))
        with self._device.use():
            for row, job in enumerate(jobs):
                own = {EMBEDDINGS[name]: value[row :: len(jobs)] for name, value in changed.items()}
                self._revise(job, state.guidance_scale, cfg_batch, own)

    def _revise(self, job: Job, guidance_scale: float, cfg_batch: int, changed: dict[str, Tensor]) -> None:
        old = job.request
        if job.history is not None:  # Earlier steps keep the guidance that they had.
            outputs = job.history[:, OUTPUT:].unbind(1)
            guided = sum(weight * output for weight, output in zip(old.guidance, outputs, strict=True))
            job.history = torch.stack([*job.history[:, :OUTPUT].unbind(1), *[guided] * cfg_batch], 1)  # type: ignore[list-item]
        job.request = replace(
            old, params=replace(old.params, guidance_scale=guidance_scale), coefficients=None
        )
        if not changed and cfg_batch == old.cfg_batch:
            return
        rows = {name: value[-cfg_batch:] for name, value in _embeddings(old).items()}
        for name, value in changed.items():
            value = value.to(rows[name].dtype).contiguous()
            rows[name] = value if name == "time_ids" else self._device.upload(value)
        if any(len(value) != cfg_batch for value in rows.values()):
            raise RequestError(
                "a callback that switches guidance on must return embeddings with negative rows"
            )
        time_ids = rows.pop("time_ids", None)
        # Copies, because a module takes no row that starts in the middle of a vector.
        encoded = old.encoded | {name: value.clone() for name, value in rows.items()}
        job.revise(cfg_batch=cfg_batch, time_ids=time_ids, encoded=encoded)


def _embeddings(request: Request) -> dict[str, Tensor]:
    """All that has a row for the negative prompt."""
    held = {name: x for name, x in request.encoded.items() if name in ("text", "pooled", "image_tokens")}
    return held | ({} if request.time_ids is None else {"time_ids": request.time_ids})


def _is_same(value: Tensor, before: Tensor | None) -> bool:
    return before is not None and torch.equal(value.cpu(), before)


def _check_shape(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise RequestError(
            f"the callback returned {name} of shape {list(value.shape)}, and it must be {list(shape)}"
        )
