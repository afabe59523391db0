"""Prompts to images: the public API, which is called as diffusers' pipelines are."""

import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.runtime.drop_in.arguments import by_name, split_call
from ait_diffusion.runtime.drop_in.attributes import Attributes
from ait_diffusion.runtime.drop_in.callbacks import CallState, StepCallbacks
from ait_diffusion.runtime.drop_in.generators import use_generators
from ait_diffusion.runtime.engine import GeneratedImage
from ait_diffusion.runtime.errors import RequestError, UnsupportedError
from ait_diffusion.runtime.options import Options, check_lora_scales
from ait_diffusion.runtime.paths import MANIFEST, find_bundle
from ait_diffusion.runtime.sampling.request import Job

OUTPUT_TYPES = ("pil", "np", "pt", "latent")


@dataclass(frozen=True)
class Output:
    images: Any  # A list of PIL images, or one array or tensor, as `output_type` says.
    seeds: list[int | None]  # None where the noise came from a `generator`.
    nsfw_content_detected: list[bool] | None  # None without a safety checker.
    warnings: list[str]

    def __getitem__(self, key: Any) -> Any:
        """By name or by position, as diffusers' outputs are."""
        return vars(self)[key] if isinstance(key, str) else (self.images, self.nsfw_content_detected)[key]


class Pipeline(Attributes):
    """A bundle loaded on one device. Several threads may call it at once."""

    def __call__(self, prompt: Any = None, *args: Any, output_type: str = "pil", **options: Any) -> Any:
        """Generate each prompt's images. Image i of the call uses `seed + i`.

        It takes `Options`, and diffusers' `generator`, callbacks, `cross_attention_kwargs`, `output_type` and
        `return_dict`.
        """
        manifest = self.bundle.manifest
        values = self._style.name_arguments((prompt, *args), options, manifest)
        output_type, return_dict = values.pop("output_type", output_type), values.pop("return_dict", True)
        if output_type not in OUTPUT_TYPES:
            raise RequestError(f"output_type must be one of {', '.join(OUTPUT_TYPES)}, not {output_type!r}")
        if output_type != "pil" and "padding_mask_crop" in values:
            raise RequestError('padding_mask_crop needs output_type="pil"')
        generator, lora_scale = (
            values.pop("generator", None),
            _lora_scale(values.pop("cross_attention_kwargs", None)),
        )
        callbacks = StepCallbacks(self.executor, self.dtype, self.family.is_sdxl, values)
        if generator is not None and "seed" in values:
            raise RequestError("give seed or generator, not both")
        if generator is None and "seed" not in values:  # From torch's own, which `torch.manual_seed` sets.
            values["seed"] = int(torch.randint(2**31, (), device="cpu"))
        requests, pictures = split_call(values, manifest.controlnets)
        jobs = self._start_all(requests, lora_scale)
        if generator is not None:
            use_generators(jobs, generator, pictures)
        in_lockstep = generator is not None or bool(callbacks)
        if in_lockstep and len({job.request.size for job in jobs}) > 1:
            raise RequestError(
                "with a generator or a callback, images must have one size", fix="give width and height"
            )
        notes = list(dict.fromkeys(note for job in jobs for note in job.warnings))
        results = self._run(jobs, output_type, in_lockstep, callbacks, lora_scale)
        output = self._output(results, output_type, notes)
        for note in output.warnings:
            warnings.warn(note, stacklevel=2)
        return output if return_dict else output[: 1 if self.family.is_sdxl else 2]

    def encode_prompt(self, *args: Any, **named: Any) -> tuple[Tensor | None, ...]:
        """The prompt's embeddings and the negative prompt's, and for SDXL their pooled ones."""
        values = by_name((*self.family.encode_prompt_arguments, "lora_scale", "clip_skip"), args, named)
        values = {name: value for name, value in values.items() if value is not None}
        device, repeats = values.pop("device", self.device), values.pop("num_images_per_prompt", 1)
        uses_cfg, lora_scale = values.pop("do_classifier_free_guidance", True), values.pop("lora_scale", 1)
        if unknown := sorted(values.keys() - {*self.family.encode_prompt_arguments, "clip_skip", "loras"}):
            raise RequestError(f"encode_prompt takes no {unknown[0]} for this model")
        per_prompt = []
        for each in split_call(values)[0]:
            _, loras, prompts = self._read_prompts(Options.parse(each), uses_cfg, lora_scale)
            with self.executor.use():
                self._merger.use(loras)
                encoded = self._denoiser.encoders.encode_prompts(prompts)
            per_prompt.append(
                self.executor.download(*(encoded[x] for x in ("text", "pooled") if x in encoded))
            )
        if len({text.shape for text, *_ in per_prompt}) > 1:
            raise RequestError(
                "these prompts need different numbers of chunks", fix="encode them one at a time"
            )
        results: list[Tensor | None] = []
        for tensors in zip(*per_prompt, strict=True):
            rows = torch.stack(tensors, 1).repeat_interleave(repeats, 1).to(device)
            results += [rows[-1], rows[0] if uses_cfg else None]
        return tuple(results)

    def _start_all(self, requests: list[dict[str, Any]], lora_scale: float) -> list[Job]:
        jobs: list[Job] = []
        for options in [Options.parse(values) for values in requests]:
            seed = None if options.seed is None else options.seed + len(jobs)
            jobs += self.start(options.model_copy(update={"seed": seed}), lora_scale=lora_scale)
        return jobs

    def _run(
        self,
        jobs: list[Job],
        output_type: str,
        in_lockstep: bool,
        callbacks: StepCallbacks,
        lora_scale: float,
    ) -> list[GeneratedImage]:
        """It empties `jobs`, so that a finished batch gives its memory back."""
        total = sum(job.steps for job in jobs)
        state = CallState(
            jobs[0].request.params.guidance_scale,
            jobs[0].request.cfg_batch == 2,
            jobs[0].steps,
            jobs[0].request.schedule.scheduler,
        )
        for job in jobs if callbacks else ():
            job.needs += ("callback",)

        def after_step(stepped: list[Job]) -> None:
            if callbacks:
                loras, scales = self._loras, self._ip_adapter_scales
                callbacks.run(self, state, stepped)
                if self._loras is not loras or self._ip_adapter_scales != scales:
                    for job in stepped:
                        self._take_up_adapters(
                            job, lora_scale, self._loras is not loras, self._ip_adapter_scales != scales
                        )
            for job in stepped if state.interrupt else ():
                job.stop()

        with self._calling(state):
            taken = (jobs.pop(0) for _ in range(len(jobs)))
            return list(
                self.generate(taken, total, output_type, in_lockstep=in_lockstep, after_step=after_step)
            )

    def _take_up_adapters(
        self, job: Job, lora_scale: float, has_new_loras: bool, has_new_scales: bool
    ) -> None:
        """What a callback has set on the pipeline."""
        if has_new_loras:
            job.revise(loras=self._loras.current(lora_scale))
        if has_new_scales and job.request.image_prompt:
            job.revise(image_prompt=replace(job.request.image_prompt, scales=self._ip_adapter_scales))

    def _output(self, results: list[GeneratedImage], output_type: str, notes: list[str]) -> Output:
        images: Any = [result.image for result in results]
        if output_type != "pil":
            images = torch.stack([result.tensor for result in results if result.tensor is not None])
            images = images.float().numpy() if output_type == "np" else images.movedim(-1, 1).contiguous()
        flags = (
            [result.flagged for result in results]
            if self._checks_images and output_type != "latent"
            else None
        )
        notes = notes + [result.warning for result in results if result.warning]
        return Output(images, [result.seed for result in results], flags, notes)


def _lora_scale(cross_attention_kwargs: dict[str, Any] | None) -> float:
    given = {"scale": 1.0} | (cross_attention_kwargs or {})
    if others := sorted(given.keys() - {"scale"}):
        raise UnsupportedError(
            f"cross_attention_kwargs takes no {others[0]}",
            cause="attention is compiled, so only the LoRAs' scale can be given",
            fix="use the diffusers pipeline for it",
        )
    check_lora_scales([scale := float(given["scale"])])
    return scale


_loaded: dict[tuple[Path, str], tuple[tuple[int, int], Pipeline]] = {}
_loading = threading.Lock()


def run_pipeline(
    prompt: str | Sequence[str] | None = None,
    *,
    bundle: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    **options: Any,
) -> Any:
    """A PIL image of `prompt`, or a list for several. The bundle is loaded once per process and build."""
    key = find_bundle(bundle), str(device or "")
    with _loading:
        manifest = key[0] / MANIFEST
        build = (manifest.stat().st_ino, manifest.stat().st_mtime_ns) if manifest.exists() else (0, 0)
        if key not in _loaded or _loaded[key][0] != build:
            _loaded.pop(key, None)  # Not closed: its memory goes back when the last call in it returns.
            _loaded[key] = build, Pipeline.load(bundle, device)
        _, pipe = _loaded[key]
    images = pipe(prompt, **options)[0]
    return images[0] if len(images) == 1 and not isinstance(prompt, list | tuple) else images
