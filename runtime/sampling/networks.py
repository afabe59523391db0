"""One step's calls: the ControlNets that act in it, then the variant of the UNet that the batch needs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ait_diffusion.runtime.bundle.manifest import (
    CFG_BATCH,
    IMAGE_CONTEXT,
    IMAGE_INDEX,
    RESIDUAL,
    Manifest,
    numbered,
    unet_module,
)
from ait_diffusion.runtime.device.device import CapturedCall, Device
from ait_diffusion.runtime.errors import ModuleError
from ait_diffusion.runtime.modules.base import Module
from ait_diffusion.runtime.sampling.request import Job


class Networks:
    """Fills every input that the manifest lists for a network: per step, or once for each batch."""

    def __init__(
        self,
        manifest: Manifest,
        modules: Mapping[str, Module],
        device: Device,
        per_step: Mapping[str, list[str]],
    ) -> None:
        self._modules, self._device, self._per_step = modules, device, per_step
        self._controlnets = 0 if manifest.has_fused_controlnet else manifest.controlnets

    def predict(self, jobs: Sequence[Job]) -> Sequence[Tensor]:
        """Each job's rows of the UNet's output, which last until the next replay."""
        controlled = {
            index: acting
            for index in range(self._controlnets)
            if (acting := [job for job in jobs if _control_scale(job, index)])
        }
        has_image_prompt = any(IMAGE_CONTEXT in job.request.conditioning["unet"] for job in jobs)
        call = self._fill(unet_module(control=bool(controlled), image_prompt=has_image_prompt), "unet", jobs)
        if controlled:
            self._sum_residuals(call, jobs, controlled)
        return self._device.replay(call)["prediction"].split(_rows(jobs))

    def _sum_residuals(
        self, unet: CapturedCall, jobs: Sequence[Job], controlled: dict[int, list[Job]]
    ) -> None:
        """A ControlNet runs only for the jobs that it acts on. The rows of the others stay zero."""
        sums = {
            name: dict(zip(jobs, buffer.zero_().split(_rows(jobs)), strict=True))
            for name, buffer in unet.inputs.items()
            if name.startswith(RESIDUAL)
        }
        for index, acting in controlled.items():
            network = numbered("controlnet", index)
            residuals = self._device.replay(self._fill(network, network, acting))
            for depth, (name, residual) in enumerate(residuals.items()):
                for job, rows in zip(acting, residual.split(_rows(acting)), strict=True):
                    total, scale = sums[name][job], _control_scale(job, index)
                    if job.request.options.guess_mode:  # Only the prompt's row, from a tenth up with depth.
                        total, rows = total[-1], rows[-1]
                        scale *= 10 ** (depth / (len(residuals) - 1) - 1)
                    total.add_(rows, alpha=scale)

    def _fill(self, module: str, network: str, jobs: Sequence[Job]) -> CapturedCall:
        height, width, _ = jobs[0].latents.shape
        dims = {"images": len(jobs), CFG_BATCH: sum(_rows(jobs)), "height": height, "width": width}
        call = self._device.prepare(self._modules[module], dims | {"tokens": jobs[0].request.prompts.tokens})
        members = [job.key for job in jobs]
        if (
            call.filled_for != members
        ):  # These stay in the static buffers while the batch has the same members.
            call.filled_for = None
            self._fill_for_batch(call, network, jobs)
            call.filled_for = members
        for job, sample in zip(jobs, call.inputs["sample"], strict=True):
            torch.mul(job.latents, job.request.schedule.input_scales[job.step], out=sample)
        for name in self._per_step[network]:
            values = [job.request.conditioning[network][name][job.step] for job in jobs]
            buffers = call.inputs[name].split([len(value) for value in values])
            for buffer, value in zip(buffers, values, strict=True):
                buffer.copy_(value)
        return call

    def _fill_for_batch(self, call: CapturedCall, network: str, jobs: Sequence[Job]) -> None:
        given = [job.request.conditioning[network] | job.own_inputs for job in jobs]
        for name, buffer in call.inputs.items():
            if name == IMAGE_INDEX:
                image_index = [index for index, rows in enumerate(_rows(jobs)) for _ in range(rows)]
                buffer.copy_(self._device.upload(torch.tensor(image_index)))
            elif name == IMAGE_CONTEXT:  # Values of zero add nothing, for a job that has no image prompt.
                for rows, inputs in zip(buffer.zero_().split(_rows(jobs)), given, strict=True):
                    if name in inputs:
                        rows.copy_(inputs[name])
            elif name == "sample" or name in self._per_step[network] or name.startswith(RESIDUAL):
                continue
            elif name in given[0]:
                torch.cat([inputs[name] for inputs in given], out=buffer)
            else:
                raise ModuleError(
                    f"the {call.module.name} module takes an input that this runtime cannot make: {name}",
                    fix="run the bundle with the version of ait-diffusion that built it",
                )


def _rows(jobs: Sequence[Job]) -> list[int]:
    return [job.request.cfg_batch for job in jobs]


def _control_scale(job: Job, index: int) -> float:
    return job.request.controls[index][job.step] if index in job.request.controls else 0
