"""A bundle and a diffusers pipeline behind the same calls."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ait_diffusion.bench.cases import BenchCase
from ait_diffusion.bench.measure import Work
from ait_diffusion.bench.openvino_peer import with_openvino
from ait_diffusion.compile.checkpoint.checkpoint import Checkpoint
from ait_diffusion.compile.example_inputs import example_images
from ait_diffusion.compile.verify.reference import reference_arguments, reference_pipeline
from ait_diffusion.runtime.bundle.manifest import Manifest
from ait_diffusion.runtime.options import EMBEDDING_OPTIONS, Options, Task
from ait_diffusion.runtime.pipeline import Pipeline
from ait_diffusion.runtime.sampling.schedulers import SchedulerChoice, stated_config

COMPILE_MODES = {"compile": "reduce-overhead", "max-autotune": "max-autotune"}


def case_options(case: BenchCase, manifest: Manifest) -> dict[str, Any]:
    images = example_images(manifest, case.width, case.height, case.task)
    left_out = ("control_image", "ip_adapter_image") if case.plain else ()
    return case.options | {name: x for name, x in images.items() if name not in left_out} | {"seed": 0}


def without_adapters(checkpoint: Checkpoint) -> Checkpoint:
    parts = tuple(part for part in checkpoint.parts if part not in checkpoint.controlnets)
    return replace(checkpoint, parts=parts, ip_adapter=None)


def _python_arguments(case: BenchCase) -> dict[str, Any]:
    """Those that no server takes."""
    arguments: dict[str, Any] = {"generator": torch.Generator().manual_seed(0)} if case.generator else {}
    return arguments | ({"callback_on_step_end": lambda *args: args[-1]} if case.callback else {})


class BundleRunner:
    can_swap_lora = True

    def __init__(self, bundle: Path, device: torch.device, lora: Path | None = None) -> None:
        self.pipe = Pipeline.load(bundle, device)
        self.pipe.set_progress_bar_config(disable=True)
        if lora:
            self.swap_lora(lora)

    def swap_lora(self, lora: Path) -> None:
        self.pipe.set_loras({lora: 1})

    def call(self, case: BenchCase) -> Any:
        options = case_options(case, self.pipe.bundle.manifest)
        if case.generator:
            del options["seed"]
        return self.pipe(**options, **_python_arguments(case)).images[0]

    def parts(self, case: BenchCase) -> tuple[Work, Work, Work]:
        """The text encoders, a step and the VAE. Only our step includes guidance and the scheduler."""
        pipe, manifest = self.pipe, self.pipe.bundle.manifest
        jobs = pipe.start(Options.parse(case_options(case, manifest) | {"num_inference_steps": 4}))
        batches = [
            jobs[start : start + manifest.max_batch] for start in range(0, len(jobs), manifest.max_batch)
        ]
        for batch in batches:
            pipe.step(batch)
        latents = [job.latents for job in jobs]

        def step() -> None:
            """The second step, again and again: the first also conditions, and LCM has few to give."""
            for job, before in zip(jobs, latents, strict=True):
                job.step, job.latents = 1, before
            for batch in batches:
                pipe.step(batch)

        def encode() -> None:
            with pipe.executor.use():
                for name in jobs[0].request.prompts.token_ids:
                    pipe.executor.replay(
                        pipe.executor.prepare(pipe.modules[name], {"texts": jobs[0].request.cfg_batch})
                    )

        def decode() -> None:
            with pipe.executor.use():
                vae = pipe.modules["vae"]
                pipe.executor.run(
                    vae, latents=latents[0][None].to(getattr(torch, vae.spec.inputs["latents"].dtype))
                )

        return encode, step, decode


class DiffusersRunner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        manifest: Manifest,
        device: torch.device,
        peer: str,
        task: Task = "txt2img",
        lora: Path | None = None,
    ) -> None:
        """The peer of the bundle that has `manifest`: the same networks, in the same precision."""
        self._manifest = manifest
        self.pipe = pipe = reference_pipeline(checkpoint, getattr(torch, manifest.dtype), task).to(device)
        self._scheduler_config = stated_config(pipe.scheduler)
        self.can_swap_lora = peer == "eager"  # The others run on copies of the weights.
        if lora:
            pipe.load_lora_weights(lora)
            pipe.fuse_lora()
            if not self.can_swap_lora:
                pipe.unload_lora_weights()  # The weights stay merged, and PEFT's wrappers go.
        if mode := COMPILE_MODES.get(peer):
            compiled = partial(torch.compile, mode=mode, fullgraph=True, dynamic=False)
            for network in (*self._networks("controlnet", "unet"), pipe.vae):
                network.to(memory_format=torch.channels_last)
            if not checkpoint.ip_adapter:  # Fusing would replace its attention processors.
                pipe.unet.fuse_qkv_projections()
            step = compiled(pipe.unet.forward)
            # Without guidance a scheduler keeps the output itself, which the next replay overwrites.
            pipe.unet.forward = lambda *args, **named: (step(*args, **named)[0].clone(),)
            pipe.vae.decode = compiled(pipe.vae.decode)
            for controlnet in self._networks("controlnet"):
                controlnet.forward = compiled(controlnet.forward)
        if peer == "openvino":
            for network in self._networks("controlnet", "unet"):
                network.forward = with_openvino(network, network.forward)
            pipe.vae.decode = with_openvino(pipe.vae, pipe.vae.decode)

    def call(self, case: BenchCase) -> Any:
        arguments = reference_arguments(case_options(case, self._manifest)) | _python_arguments(case)
        if name := arguments.pop("scheduler", None):
            self.pipe.scheduler = SchedulerChoice(self._scheduler_config, name=name).make()
        if case.chunks > 1:
            arguments |= {"prompt": None} | self._encode_chunks(case.prompt_chunks)
        return self.pipe(**arguments).images[0]

    def swap_lora(self, lora: Path) -> None:
        self.pipe.unfuse_lora()
        self.pipe.unload_lora_weights()
        self.pipe.load_lora_weights(lora)
        self.pipe.fuse_lora()

    def parts(self, case: BenchCase) -> tuple[Work, Work, Work]:
        """Each repeats calls that the pipeline made to its networks, so nothing is compiled again."""
        encodes: list[Work] = []
        steps: list[Work] = []
        decodes: list[Work] = []
        stepping, vae, vae_dtypes = self._networks("controlnet", "unet"), self.pipe.vae, []
        methods = [
            (encoder, "forward", encodes) for encoder in self._networks("text_encoder", "text_encoder_2")
        ]
        methods += [(network, "forward", steps) for network in stepping] + [(vae, "decode", decodes)]

        def recording(method: Callable[..., Any], calls: list[Work]) -> Callable[..., Any]:
            def record(*args: Any, **named: Any) -> Any:
                vae_dtypes.append(vae.dtype)
                calls.append(partial(method, *args, **named))
                return method(*args, **named)

            return record

        originals = [getattr(network, name) for network, name, _ in methods]
        for (network, name, calls), method in zip(methods, originals, strict=True):
            setattr(network, name, recording(method, calls))
        self.call(replace(case, steps=2))
        for (network, name, _), method in zip(methods, originals, strict=True):
            setattr(network, name, method)
        torch.nn.Module.to(vae, vae_dtypes[-1])  # SDXL's is in fp32 only while it decodes.
        return _repeat(encodes), _repeat(steps[-len(stepping) :]), _repeat(decodes)

    @torch.no_grad()
    def _encode_chunks(self, chunks: list[str]) -> dict[str, Tensor]:
        """diffusers would truncate a long prompt, so it is given the chunks' embeddings, joined."""
        embeds = self.pipe.encode_prompt(
            chunks, device=self.pipe.device, num_images_per_prompt=1, do_classifier_free_guidance=True
        )
        return {
            name: value[:1] if "pooled" in name else value.flatten(0, 1)[None]
            for name, value in zip(EMBEDDING_OPTIONS, embeds, strict=False)  # Only SDXL has pooled ones.
        }

    def _networks(self, *names: str) -> list[Any]:
        return [self.pipe.components[name] for name in names if name in self.pipe.components]


def _repeat(calls: list[Work]) -> Work:
    return torch.no_grad()(lambda: [call() for call in calls])
