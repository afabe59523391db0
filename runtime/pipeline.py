"""Prompts to images: the public API, and the step-by-step one that servers use."""

import os
import secrets
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from ait_diffusion.runtime.adapters.lora import LoraRegistry, LoraSet
from ait_diffusion.runtime.adapters.lora_merge import LoraMerger
from ait_diffusion.runtime.adapters.lora_tags import split_lora_tags
from ait_diffusion.runtime.adapters.textual_inversion import (
    Inversion,
    add_word,
    parse_inversion,
    read_inversion,
)
from ait_diffusion.runtime.arguments import split_call
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.bundle.reading import reading_tensors
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.device.host import claim
from ait_diffusion.runtime.errors import ModuleError, RequestError
from ait_diffusion.runtime.families import family_of
from ait_diffusion.runtime.modules import Modules
from ait_diffusion.runtime.options import Options, SchedulerName
from ait_diffusion.runtime.parameters import KEY, describe
from ait_diffusion.runtime.paths import MANIFEST, find_bundle
from ait_diffusion.runtime.sampling.denoise import Denoiser
from ait_diffusion.runtime.sampling.images import read_images
from ait_diffusion.runtime.sampling.prompts import PromptEncoder
from ait_diffusion.runtime.sampling.request import Job, Request
from ait_diffusion.runtime.sampling.safety import SafetyChecker
from ait_diffusion.runtime.sampling.schedule import plan
from ait_diffusion.runtime.sampling.schedulers import SchedulerChoice
from ait_diffusion.runtime.verify.first_load import check_references

OUTPUT_TYPES = ("pil", "np", "pt", "latent")
WARM_UP_SCHEDULER: SchedulerName = "ddim"  # The checkpoint's own may need a package that is not installed.
STEPS_AHEAD = 4  # How far the host may lead the device, so that progress and Ctrl-C are prompt.


@dataclass(frozen=True)
class GeneratedImage:
    image: Image.Image  # Black if flagged.
    seed: int
    flagged: bool
    tensor: Tensor | None = None  # For the output types other than "pil".

    @property
    def warning(self) -> str:
        if not self.flagged:
            return ""
        return f"the safety checker flagged the image of seed {self.seed}, so it is black"


@dataclass(frozen=True)
class Output:
    images: Any  # A list of PIL images, or one array or tensor, as `output_type` says.
    seeds: list[int]
    nsfw_content_detected: list[bool] | None  # None without a safety checker.
    warnings: list[str]


class Pipeline:
    """A bundle loaded on one device. Several threads may call it at once."""

    def __init__(self, bundle: Bundle, device: str | torch.device | None = None) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        where = bundle.check_host(device)
        claim(where)
        self.device = Device(where, pdl=manifest.pdl)
        self.dtype = getattr(torch, manifest.dtype)
        self.family = family_of(manifest)
        self._progress_bar: dict[str, Any] = {"disable": True}
        self._checker: SafetyChecker | None = None
        self._loras: LoraSet = ()

        tensor_files = [name for name in manifest.files if name.endswith(".safetensors")]
        libraries = [spec.library for spec in manifest.modules.values()]
        text_files = sorted(manifest.files.keys() - {*tensor_files, *libraries})
        bundle.check_hashes(text_files)
        with reading_tensors(bundle, tensor_files) as files:  # Meanwhile, the slow imports.
            self._prompt_encoder = PromptEncoder(bundle.path, manifest, self.family.text_encoders)
            self._scheduler_config = (bundle.path / "scheduler/scheduler_config.json").read_text("utf-8")
            SchedulerChoice(self._scheduler_config, name=WARM_UP_SCHEDULER).make()
        with self.device.use():
            self.modules = Modules(bundle, files, where)
        self._denoiser = Denoiser(self.family, self.modules, self.device)
        self._registry = LoraRegistry(bundle, files)
        self._merger = LoraMerger(self._registry, self.modules, self.device)
        check_references(self)  # It generates images, which what follows would change.

        self._progress_bar = {"disable": None}
        if manifest.safety_checker:
            with self.device.use():
                self._checker = SafetyChecker(bundle, files, where, self.dtype)
        for word, name in manifest.inversions.items():
            content = files[name].tensors | files[name].metadata
            self._add_word(parse_inversion(name, word, content, self._text_widths))
        bundle.check_hashes(
            text_files
        )  # The libraries read these for themselves, so again, in case of a copy.

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] | None = None, device: str | torch.device | None = None
    ) -> Self:
        """Load a bundle. It holds native code, so load only bundles that you trust."""
        return cls(Bundle.find(path), device)

    def __call__(
        self, prompt: str | Sequence[str] | None = None, *, output_type: str = "pil", **options: Any
    ) -> Output:
        """Generate each prompt's images. Image i of the call uses `seed + i`. See `Options`."""
        if output_type not in OUTPUT_TYPES:
            raise RequestError(f"output_type must be one of {', '.join(OUTPUT_TYPES)}, not {output_type!r}")
        jobs = self._start_all(prompt, options)
        notes = list(dict.fromkeys(note for job in jobs for note in job.warnings))
        total = sum(job.steps for job in jobs)
        # Taken off the list, so that a finished batch gives its memory back.
        results = list(self.generate((jobs.pop(0) for _ in range(len(jobs))), total, output_type))
        notes += [result.warning for result in results if result.warning]
        for note in notes:
            warnings.warn(note, stacklevel=2)
        images: Any = [result.image for result in results]
        if output_type != "pil":
            images = torch.stack([result.tensor for result in results if result.tensor is not None])
            images = images.float().numpy() if output_type == "np" else images.movedim(-1, 1)
        is_checked = self.bundle.manifest.safety_checker and output_type != "latent"
        flags = [result.flagged for result in results] if is_checked else None
        return Output(images, [result.seed for result in results], flags, notes)

    def generate(
        self, jobs: Iterable[Job], total_steps: int | None = None, output_type: str = "pil"
    ) -> Iterator[GeneratedImage]:
        """Each job's image, in order and as soon as it is done. Neighbours share a batch where they can."""
        with tqdm(total=total_steps, unit="step", **self._progress_bar) as bar:
            for _, alike in groupby(jobs, lambda job: job.batch_key):
                while batch := list(islice(alike, self.bundle.manifest.max_batch)):
                    self._denoise(batch, bar)
                    yield from (self.finish(job, output_type) for job in batch)

    def start(self, options: Options, *, max_pixels: int | None = None) -> list[Job]:
        """Check a request and return one job per image. No device work happens before the first step.

        `max_pixels` limits all its images together. The cheapest checks come first.
        """
        self.device.check_usable()
        family = self.family
        family.check_supported(options)
        text, tags = split_lora_tags(options.prompt)
        options = options.model_copy(update={"prompt": text})
        loras = self._registry.for_request(self._loras, options.loras, tags)
        params = family.resolve_defaults(options)
        lora_words = [inversion for adapter, _ in loras for inversion in adapter.words]
        prompts = self._prompt_encoder.encode(options, family.uses_cfg(params), lora_words)
        images = read_images(options, self.bundle)
        count, (width, height) = options.num_images_per_prompt, images.size
        if max_pixels and count * width * height > max_pixels:
            raise RequestError(
                f"{count} images of {width}x{height} are more than the {max_pixels} pixels of one request",
                fix="ask for fewer or smaller images",
            )
        schedule = plan(
            family.scheduler(self._scheduler_config, options),
            params.num_inference_steps,
            params.strength,
            keep_all_steps=family.strength_keeps_all_steps,
        )
        request = Request(options, params, images, prompts, schedule, loras, images.warnings)
        seed = secrets.randbits(31) if options.seed is None else options.seed
        return [Job(request, seed + number) for number in range(options.num_images_per_prompt)]

    def step(self, jobs: Sequence[Job]) -> None:
        """Queue one step of up to `max_batch` unfinished jobs that have the same `batch_key`."""
        if len({job.batch_key for job in jobs}) != 1 or any(job.done for job in jobs):
            raise ValueError("a step takes unfinished jobs with one batch_key")
        with self.device.use():
            self._merger.use(jobs[0].request.loras)
            self._denoiser.step(jobs)

    def finish(self, job: Job, output_type: str = "pil") -> GeneratedImage:
        """Decode a job that is done, and wait for its image."""
        if not job.done:
            raise ValueError(f"the job is at step {job.step} of {job.steps}")
        pixels, tensor = self._download(job, output_type)
        image = Image.fromarray(np.array(pixels.numpy()[..., :3]))
        image.info[KEY] = describe(job, self.bundle.manifest)
        if output_type != "latent" and self._is_flagged(image):
            black = None if tensor is None else torch.zeros_like(tensor)
            return GeneratedImage(Image.new("RGB", image.size), job.seed, True, black)
        return GeneratedImage(image, job.seed, False, tensor)

    def set_loras(self, scales: Mapping[str | os.PathLike[str], float]) -> None:
        """Merge these files, each at its scale, for later calls that name no LoRAs. `{}` removes them."""
        if not isinstance(scales, Mapping):
            raise RequestError("set_loras takes a dictionary of paths and scales, such as {path: 1.0}")
        Options.parse({"prompt": "", "loras": {str(n): scale for n, scale in enumerate(scales.values())}})
        self.device.check_usable()
        lora_set = tuple((self._registry.read(path), float(scale)) for path, scale in scales.items() if scale)
        with self.device.use():
            self._merger.use(lora_set)
            self._loras = lora_set

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Let calls choose this LoRA with `loras={name: scale}`."""
        Options.parse({"prompt": "", "loras": {name: 1}})
        self.device.check_usable()
        self._registry.add(name, path)

    def load_textual_inversion(self, path: str | os.PathLike[str], token: str | None = None) -> str:
        """Teach prompts a word, and return it: `token`, else the word in the file, else the file's name."""
        inversion = read_inversion(path, token, self._text_widths)
        self._add_word(inversion)
        return inversion.word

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
        self.device.close(*self.modules.values())  # First: no other thread can use the rest after it.
        self.modules.drop_unused()
        self._merger.close()
        self._registry.close()
        self._checker = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _text_widths(self) -> list[int]:
        specs = self.bundle.manifest.modules
        return [int(specs[name].outputs["text"].shape[-1]) for name in self.family.text_encoders]

    def _add_word(self, inversion: Inversion) -> None:
        with self.device.use():  # For its lock.
            self._prompt_encoder.words = add_word(self._prompt_encoder.words, inversion)

    def _start_all(self, prompt: str | Sequence[str] | None, options: dict[str, Any]) -> list[Job]:
        jobs: list[Job] = []
        for each in [Options.parse(values) for values in split_call(prompt, options)]:
            jobs += self.start(each.model_copy(update={"seed": jobs[-1].seed + 1}) if jobs else each)
        return jobs

    def _download(self, job: Job, output_type: str) -> tuple[Tensor, Tensor | None]:
        """The job's 8-bit pixels and, unless `output_type` is "pil", the values before rounding."""
        with self.device.use():
            values = job.latents if output_type == "latent" else self._decode(job.latents)
            is_finite = torch.stack([job.latents.isfinite().all(), values.isfinite().all()])
            if output_type != "latent":
                values = (values.float() * 0.5 + 0.5).clamp(0, 1)
            wanted = [is_finite, (values * 255).round().to(torch.uint8)]
            if output_type != "pil":
                wanted.append(values)
        is_finite, pixels, *rest = self.device.download(*wanted)
        if not is_finite.all():
            raise self._not_finite(job, "VAE" if is_finite[0] else "UNet")
        return pixels, rest[0] if rest else None

    def _not_finite(self, job: Job, stage: str) -> ModuleError:
        """The weights were checked at load, and a build has generated images from them."""
        what, dtype = f"the {stage} gave non-finite values on {self.device.name}", self.bundle.manifest.dtype
        if loras := ", ".join(f"{adapter.name} at {scale:g}" for adapter, scale in job.request.loras):
            cause = f"with the LoRA {loras}, its activations overflow {dtype}"
            return ModuleError(what, cause=cause, fix="lower the LoRA's scale, or leave it out")
        fix = "try a lower guidance_scale, and no embeddings; if it remains, run `ait-diffusion verify`"
        return ModuleError(what, cause=f"its activations overflow {dtype}", fix=fix)

    def _decode(self, latents: Tensor) -> Tensor:
        vae = self.modules["vae"]
        unscaled = latents / self.bundle.manifest.latents.scaling_factor
        dtype = getattr(torch, vae.spec.inputs["latents"].dtype)
        return self.device.run(vae, latents=unscaled.to(dtype)[None])["image"][0]

    def _is_flagged(self, image: Image.Image) -> bool:
        if not self.bundle.manifest.safety_checker:
            return False
        with self.device.use():  # This raises once `close` may have dropped the checker.
            return self._checker is not None and self._checker.flags(image)

    def _denoise(self, batch: list[Job], bar: tqdm) -> None:
        events = []
        while batch := [job for job in batch if not job.done]:
            self.step(batch)
            events.append(self.device.record_event())
            if len(events) > STEPS_AHEAD:
                events.pop(0).synchronize()  # An old step: the device still has the newer ones to work on.
            bar.update(len(batch))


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
    images = pipe(prompt, **options).images
    return images[0] if len(images) == 1 and not isinstance(prompt, list | tuple) else images
