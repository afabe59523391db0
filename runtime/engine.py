"""A loaded bundle, and the step-by-step calls that every interface generates images with."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from ait_diffusion.runtime.adapters.ip_adapter import IpAdapter, layer_scales
from ait_diffusion.runtime.adapters.lora import LoraRegistry, LoraSet
from ait_diffusion.runtime.adapters.lora_merge import LoraMerger
from ait_diffusion.runtime.adapters.lora_stack import LoraStack
from ait_diffusion.runtime.adapters.lora_tags import split_lora_tags
from ait_diffusion.runtime.adapters.textual_inversion import Inversion, add_word, parse_inversion
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.reading import reading_tensors
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.device.host import claim
from ait_diffusion.runtime.errors import ModuleError, RequestError
from ait_diffusion.runtime.families import family_of
from ait_diffusion.runtime.modules import Modules
from ait_diffusion.runtime.options import Options, SchedulerName, check_lora_scales
from ait_diffusion.runtime.parameters import KEY, describe
from ait_diffusion.runtime.sampling.control import control_scales
from ait_diffusion.runtime.sampling.denoise import Denoiser
from ait_diffusion.runtime.sampling.images import InputImages, read_images
from ait_diffusion.runtime.sampling.noise import Noise
from ait_diffusion.runtime.sampling.prompts import PromptEncoder, Prompts
from ait_diffusion.runtime.sampling.request import Job, Request, SamplingParams
from ait_diffusion.runtime.sampling.safety import SafetyChecker
from ait_diffusion.runtime.sampling.schedule import Schedule, StepOptions, plan
from ait_diffusion.runtime.sampling.schedulers import (
    AssignedScheduler,
    SchedulerChoice,
    scheduler_overrides,
    stated_config,
    step_arguments,
)
from ait_diffusion.runtime.verify.first_load import check_references

WARM_UP_SCHEDULER: SchedulerName = "ddim"  # The checkpoint's own may need a package that is not installed.
STEPS_AHEAD = 4  # How far the host may lead the device, so that progress and Ctrl-C are prompt.


@dataclass(frozen=True)
class GeneratedImage:
    image: Image.Image  # Black if flagged.
    seed: int | None  # None if the noise came from a program's own generator.
    flagged: bool
    tensor: Tensor | None = None  # For the output types other than "pil".

    @property
    def warning(self) -> str:
        if not self.flagged:
            return ""
        which = "an image" if self.seed is None else f"the image of seed {self.seed}"
        return f"the safety checker flagged {which}, so it is black"


class Engine:
    """A bundle loaded on one device. Several threads may use it at once."""

    def __init__(self, bundle: Bundle, device: str | torch.device | None = None) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        where = bundle.check_host(device)
        claim(where)
        self.executor = Device(where, pdl=manifest.pdl)
        self.family = family_of(manifest)
        self._progress_bar: dict[str, Any] = {"disable": True}
        self._checker: SafetyChecker | None = None
        self._checks_images = False
        self._loras = LoraStack()
        self._scheduler: Any = None  # One that a program has assigned.

        tensor_files = [name for name in manifest.files if name.endswith(".safetensors")]
        libraries = [spec.library for spec in manifest.modules.values()]
        text_files = sorted(manifest.files.keys() - {*tensor_files, *libraries})
        bundle.check_hashes(text_files)
        with reading_tensors(bundle, tensor_files) as files:  # Meanwhile, the slow imports.
            self._prompt_encoder = PromptEncoder(bundle.path, manifest, self.family.text_encoders)
            self._scheduler_config = (bundle.path / "scheduler/scheduler_config.json").read_text("utf-8")
            SchedulerChoice(self._scheduler_config, name=WARM_UP_SCHEDULER).make()
        with self.executor.use():
            self.modules = Modules(bundle, files, where)
        spec = manifest.ip_adapter
        self._ip_adapter = IpAdapter(bundle, spec, files, self.executor) if spec else None
        self._ip_adapter_scales = layer_scales(1, spec) if spec else ()
        self._denoiser = Denoiser(self.family, self.modules, self.executor, self._ip_adapter)
        self._registry = LoraRegistry(bundle, files)
        self._merger = LoraMerger(self._registry, self.modules, self.executor)
        check_references(self)  # It generates images, which what follows would change.

        self._progress_bar = {"disable": None}
        if manifest.safety_checker:
            with self.executor.use():
                self._checker = SafetyChecker(bundle, files, where, self._denoiser.dtype)
            self._checks_images = True
        for word, name in manifest.inversions.items():
            content = files[name].tensors | files[name].metadata
            self._add_word(parse_inversion(name, word, content, self._text_widths))
        # The libraries read these for themselves, so again, in case of a copy.
        bundle.check_hashes(text_files)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] | None = None, device: str | torch.device | None = None
    ) -> Self:
        """Load a bundle. It holds native code, so load only bundles that you trust."""
        return cls(Bundle.find(path), device)

    def generate(
        self,
        jobs: Iterable[Job],
        total_steps: int | None = None,
        output_type: str = "pil",
        *,
        in_lockstep: bool = False,
        after_step: Callable[[list[Job]], None] = lambda _: None,
    ) -> Iterator[GeneratedImage]:
        """Each job's image, in order and as soon as it is done. Neighbours share a batch where they can.

        `in_lockstep`, all of them take a step before any takes the next, however many batches that is.
        """
        with tqdm(total=total_steps, unit="step", **self._progress_bar) as bar:
            for group in [list(jobs)] if in_lockstep else self._batches(jobs):
                self._denoise(group, bar, after_step)
                yield from (self.finish(job, output_type) for job in group)

    def start(self, options: Options, *, max_pixels: int | None = None, lora_scale: float = 1) -> list[Job]:
        """Check a request and return one job per image. No device work happens before the first step.

        `max_pixels` limits all its images together. The cheapest checks come first.
        """
        self.executor.check_usable()
        family = self.family
        family.check_supported(options)
        params = family.resolve_defaults(options)
        options, loras, prompts = self._read_prompts(options, family.uses_cfg(params), lora_scale)
        images = read_images(options, self.bundle)
        _check_pixels(images, options.num_images_per_prompt, max_pixels)
        schedule, is_assigned = self._plan(options, params)
        unused = family.unused_options(options)
        if options.eta and "eta" not in step_arguments(schedule.scheduler, None, 0):
            unused.append("eta")
        cfg_batch, ip_adapter = prompts.cfg_batch, self._ip_adapter
        request = Request(
            options,
            params,
            images,
            prompts,
            schedule,
            loras,
            warnings=images.warnings + [f"{name} has no effect here, as in diffusers" for name in unused],
            cfg_batch=cfg_batch,
            time_ids=family.time_ids(options, images.size, cfg_batch),
            controls=control_scales(options, params.controlnet_conditioning_scale, images.controls, schedule),
            image_prompt=ip_adapter.read(options, cfg_batch, self._ip_adapter_scales) if ip_adapter else None,
        )
        first = secrets.randbits(31) if options.seed is None else options.seed
        return [
            Job(
                request,
                first + number,
                Noise.seeded(first + number),
                number,
                needs=("scheduler",) * is_assigned,
            )
            for number in range(options.num_images_per_prompt)
        ]

    def step(self, jobs: Sequence[Job]) -> None:
        """Queue one step of up to `max_batch` unfinished jobs that have the same `batch_key`."""
        if len({job.batch_key for job in jobs}) != 1 or any(job.done for job in jobs):
            raise ValueError("a step takes unfinished jobs with one batch_key")
        with self.executor.use():
            self._merger.use(jobs[0].request.loras)
            self._denoiser.step(jobs)

    def finish(self, job: Job, output_type: str = "pil") -> GeneratedImage:
        """Decode a job that is done, and wait for its image."""
        if not job.done:
            raise ValueError(f"the job is at step {job.step} of {job.steps}")
        pixels, tensor = self._download(job, output_type)
        image = Image.fromarray(np.array(pixels.numpy()[..., :3]))
        is_flagged = output_type != "latent" and self._is_flagged(image)
        if output_type == "pil" and (crop := job.request.images.crop):
            image = crop.paste(image)
        if is_flagged:
            black = None if tensor is None else torch.zeros_like(tensor)
            return GeneratedImage(Image.new("RGB", image.size), job.seed, True, black)
        image.info = {KEY: describe(job, self.bundle.manifest)}
        return GeneratedImage(image, job.seed, False, tensor)

    def set_loras(self, scales: Mapping[str | os.PathLike[str], float]) -> None:
        """Merge these files, each at its scale, for later calls that name no LoRAs. `{}` removes them."""
        if not isinstance(scales, Mapping):
            raise RequestError("set_loras takes a dictionary of paths and scales, such as {path: 1.0}")
        check_lora_scales(scales.values())
        self.executor.check_usable()
        lora_set = tuple((self._registry.read(path), float(scale)) for path, scale in scales.items() if scale)
        with self.executor.use():
            self._merger.use(lora_set)
            self._loras = LoraStack(files=lora_set)

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Let calls choose this LoRA with `loras={name: scale}`."""
        Options.parse({"prompt": "", "loras": {name: 1}})
        self.executor.check_usable()
        self._registry.add(name, path)

    def warm_up(self) -> None:
        """Load every kernel and, on a GPU, capture each batch size at the native size."""
        manifest = self.bundle.manifest
        for count in range(1, manifest.max_batch + 1 if manifest.device_type == "cuda" else 2):
            options = Options.parse({"prompt": "", "num_images_per_prompt": count, "num_inference_steps": 1})
            jobs = self.start(options.model_copy(update={"scheduler": WARM_UP_SCHEDULER}))
            self.step(jobs)
            self.finish(jobs[0])

    def set_progress_bar_config(self, **settings: Any) -> None:
        """Arguments for tqdm, such as `disable=True`. By default the bar shows on a terminal."""
        self._progress_bar = settings

    def close(self) -> None:
        """Give back the device's memory. Closing twice is harmless."""
        self.executor.close(*self.modules.values())  # First: no other thread can use the rest after it.
        self.modules.drop_unused()
        self._merger.close()
        self._registry.close()
        self._checker, self._loras = None, LoraStack()
        if self._ip_adapter:
            self._ip_adapter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _text_widths(self) -> list[int]:
        specs = self.bundle.manifest.modules
        return [int(specs[name].outputs["text"].shape[-1]) for name in self.family.text_encoders]

    def _add_word(self, inversion: Inversion) -> None:
        with self.executor.use():  # For its lock.
            self._prompt_encoder.words = add_word(self._prompt_encoder.words, inversion)

    def _read_prompts(
        self, options: Options, uses_cfg: bool, lora_scale: float
    ) -> tuple[Options, LoraSet, Prompts]:
        """The options come back without their LoRA tags."""
        text, tags = split_lora_tags(options.prompt)
        texts = {"prompt": text}
        if options.prompt_2:
            texts["prompt_2"], more_tags = split_lora_tags(options.prompt_2)
            tags = more_tags | tags
        options = options.model_copy(update=texts)
        loras = self._registry.for_request(self._loras.current(lora_scale), options.loras, tags)
        words = [inversion for adapter, _ in loras for inversion in adapter.words]
        return options, loras, self._prompt_encoder.encode(options, uses_cfg, words)

    def _assigned_scheduler(self) -> Any:
        return self._scheduler

    def _plan(self, options: Options, params: SamplingParams) -> tuple[Schedule, bool]:
        """And whether that is with the very scheduler that was assigned. A named one takes its settings."""
        steps = StepOptions(
            params.num_inference_steps,
            params.strength,
            self.family.strength_keeps_all_steps,
            tuple(options.timesteps or ()),
            tuple(options.sigmas or ()),
            options.denoising_start,
            options.denoising_end,
            options.eta or 0,
        )
        if (assigned := self._assigned_scheduler()) is None:
            return plan(self.family.scheduler(self._scheduler_config, options), steps), False
        if options.scheduler:
            choice = SchedulerChoice(
                stated_config(assigned), (), options.scheduler, scheduler_overrides(options)
            )
            return plan(choice, steps), False
        return plan(AssignedScheduler.of(assigned, scheduler_overrides(options)), steps), True

    def _download(self, job: Job, output_type: str) -> tuple[Tensor, Tensor | None]:
        """The job's 8-bit pixels and, unless `output_type` is "pil", the values before rounding."""
        with self.executor.use():
            values = job.latents if output_type == "latent" else self._decode(job.latents)
            is_finite = torch.stack([job.latents.isfinite().all(), values.isfinite().all()])
            if output_type != "latent":
                values = (values.float() * 0.5 + 0.5).clamp(0, 1)
            wanted = [is_finite, (values * 255).round().to(torch.uint8)]
            if output_type != "pil":
                wanted.append(values)
        is_finite, pixels, *rest = self.executor.download(*wanted)
        if not is_finite.all():
            raise self._not_finite(job, "VAE" if is_finite[0] else "UNet")
        return pixels, rest[0] if rest else None

    def _not_finite(self, job: Job, stage: str) -> ModuleError:
        """The weights were checked at load, and a build has generated images from them."""
        what, dtype = (
            f"the {stage} gave non-finite values on {self.executor.name}",
            self.bundle.manifest.dtype,
        )
        if loras := ", ".join(f"{adapter.name} at {scale:g}" for adapter, scale in job.request.loras):
            cause = f"with the LoRA {loras}, its activations overflow {dtype}"
            return ModuleError(what, cause=cause, fix="lower the LoRA's scale, or leave it out")
        fix = "try a lower guidance_scale, and no embeddings; if it remains, run `ait-diffusion verify`"
        return ModuleError(what, cause=f"its activations overflow {dtype}", fix=fix)

    def _decode(self, latents: Tensor) -> Tensor:
        vae = self.modules["vae"]
        unscaled = latents / self.bundle.manifest.latents.scaling_factor
        dtype = getattr(torch, vae.spec.inputs["latents"].dtype)
        return self.executor.run(vae, latents=unscaled.to(dtype)[None])["image"][0]

    def _is_flagged(self, image: Image.Image) -> bool:
        if not self._checks_images:
            return False
        with self.executor.use():  # This raises once `close` may have dropped the checker.
            return self._checker is not None and self._checker.flags(image)

    def _batches(self, jobs: Iterable[Job]) -> Iterator[list[Job]]:
        for _, alike in groupby(jobs, lambda job: job.batch_key):
            while batch := list(islice(alike, self.bundle.manifest.max_batch)):
                yield batch

    def _denoise(self, jobs: list[Job], bar: tqdm, after_step: Callable[[list[Job]], None]) -> None:
        events = []
        while jobs := [job for job in jobs if not job.done]:
            for batch in self._batches(jobs):
                self.step(batch)
                events.append(self.executor.record_event())
                if len(events) > STEPS_AHEAD:
                    events.pop(0).synchronize()  # An old step: the device still has newer ones to work on.
                bar.update(len(batch))
            after_step(jobs)


def _check_pixels(images: InputImages, count: int, max_pixels: int | None) -> None:
    for width, height in [images.size, *([images.crop.original.size] if images.crop else [])]:
        if max_pixels and count * width * height > max_pixels:
            raise RequestError(
                f"{count} images of {width}x{height} are more than the {max_pixels} pixels of one request",
                fix="ask for fewer or smaller images",
            )
