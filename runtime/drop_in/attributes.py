"""The attributes that programs read and assign on diffusers' pipelines. Any other is an error."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch

from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.drop_in.arguments import CallStyle
from ait_diffusion.runtime.drop_in.callbacks import CallState
from ait_diffusion.runtime.drop_in.loaders import Loaders
from ait_diffusion.runtime.drop_in.refusals import HARMLESS, no_attribute
from ait_diffusion.runtime.errors import RequestError, UnsupportedError
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.request import SamplingParams
from ait_diffusion.runtime.sampling.schedulers import AssignedScheduler, fork
from ait_diffusion.runtime.utils.imports import lazy_imports


class Attributes(Loaders):
    _is_loaded = False

    def __init__(self, bundle: Bundle, device: str | torch.device | None = None) -> None:
        self._style = CallStyle()
        self._as_built: AssignedScheduler | None = None  # The bundle's scheduler, once a program has read it.
        self._calls: dict[int, CallState] = {}  # Those in progress, by thread.
        self._last_call = CallState()
        self.requires_safety_checker = False  # diffusers only logs a warning by it.
        super().__init__(bundle, device)
        self._is_loaded = True

    def imitate(
        self,
        style: CallStyle,
        *,
        noise_dtype: torch.dtype,
        ip_adapter_scales: Sequence[float],
        has_baked_loras: bool,
    ) -> None:
        """Behave as the diffusers pipeline that the bundle was built from."""
        self._style, self._denoiser.noise_dtype, self._has_baked_loras = style, noise_dtype, has_baked_loras
        self._ip_adapter_scales = tuple(map(float, ip_adapter_scales)) or self._ip_adapter_scales

    def __getattr__(self, name: str) -> Any:
        if HARMLESS.fullmatch(name):
            return lambda *_, **__: None
        raise no_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        declared = getattr(type(self), name, None)
        is_read_only = isinstance(declared, property) and declared.fset is None
        if self._is_loaded and (is_read_only or (declared is None and name not in vars(self))):
            raise no_attribute(name, assigned=True)
        super().__setattr__(name, value)

    @property
    def device(self) -> torch.device:
        return self.executor.torch_device

    _execution_device = device

    @property
    def dtype(self) -> torch.dtype:
        return self._denoiser.dtype

    @property
    def vae_scale_factor(self) -> int:
        return self.bundle.manifest.latents.vae_scale_factor

    @property
    def image_processor(self) -> Any:
        """For programs' own use."""
        with lazy_imports:
            from diffusers.image_processor import VaeImageProcessor
        return VaeImageProcessor(vae_scale_factor=self.vae_scale_factor)

    @property
    def mask_processor(self) -> Any:
        settings = dict(do_normalize=False, do_binarize=True, do_convert_grayscale=True)
        return type(self.image_processor)(vae_scale_factor=self.vae_scale_factor, **settings)

    def to(self, *args: Any, silence_dtype_warnings: bool = False, **named: Any) -> Self:
        """A compiled pipeline stays where it is, so this only checks that it is there."""
        for wanted in (*args, *named.values()):
            if isinstance(wanted, torch.dtype):
                if wanted not in (self.dtype, self._denoiser.noise_dtype):
                    raise UnsupportedError(
                        f"this pipeline was built in {self.dtype}, and cannot change to {wanted}",
                        fix="give compile_pipeline that dtype",
                    )
            elif wanted is not None and torch.device(wanted) not in (
                self.device,
                torch.device(self.device.type),
            ):
                raise UnsupportedError(
                    f"this pipeline is on {self.device}, and cannot move to {wanted}",
                    fix="give compile_pipeline or Pipeline.load that device; pipe.close() frees this one",
                )
        return self

    @property
    def scheduler(self) -> Any:
        """In a callback, a copy of the call's own, with its timesteps."""
        if call := self._calls.get(threading.get_ident()):
            return fork(call.scheduler)
        if self._scheduler is None:
            made = self.family.scheduler(self._scheduler_config, Options.parse({"prompt": ""})).make()
            self._as_built, self._scheduler = AssignedScheduler.of(made), made
        return self._scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        needed = ("config", "set_timesteps", "scale_model_input", "step")
        if isinstance(scheduler, type) or not all(hasattr(scheduler, name) for name in needed):
            raise RequestError(
                "pipe.scheduler takes a diffusers scheduler for Stable Diffusion",
                fix='make one with from_config(pipe.scheduler.config), or pass scheduler="euler"',
            )
        if threading.get_ident() in self._calls:
            raise UnsupportedError(
                "a callback cannot change the scheduler", fix="use denoising_end and _start"
            )
        self._as_built, self._scheduler = None, scheduler

    def _assigned_scheduler(self) -> Any:
        """Reading the bundle's own changes nothing: each task still configures it as diffusers does."""
        is_as_built = self._as_built and self._as_built == AssignedScheduler.of(self._scheduler)
        return None if is_as_built else self._scheduler

    @property
    def safety_checker(self) -> Any:
        return self._checker if self._checks_images else None

    @safety_checker.setter
    def safety_checker(self, checker: Any) -> None:
        if checker is not None and checker is not self._checker:
            raise UnsupportedError(
                "pipe.safety_checker takes only None, or its own checker back",
                fix="assign None to switch it off, and check the images that you get",
            )
        self._checks_images = checker is not None

    @property
    def interrupt(self) -> bool:
        return self._call.interrupt

    @property
    def _interrupt(self) -> bool:
        return self._call.interrupt

    @_interrupt.setter
    def _interrupt(self, interrupt: bool) -> None:
        """From a callback it stops that call, and from another thread every call."""
        for call in [self._call] if threading.get_ident() in self._calls else list(self._calls.values()):
            call.interrupt = interrupt

    @property
    def guidance_scale(self) -> float:
        return self._call.guidance_scale

    @property
    def _guidance_scale(self) -> float:
        return self._call.guidance_scale

    @_guidance_scale.setter
    def _guidance_scale(self, scale: float) -> None:
        if threading.get_ident() not in self._calls:
            raise UnsupportedError(
                "only a callback can assign pipe._guidance_scale", fix="pass guidance_scale"
            )
        self._call.guidance_scale = float(scale)
        self._call.do_classifier_free_guidance = self.family.uses_cfg(SamplingParams(guidance_scale=scale))

    @property
    def do_classifier_free_guidance(self) -> bool:
        return self._call.do_classifier_free_guidance

    @property
    def num_timesteps(self) -> int:
        return self._call.num_timesteps

    _num_timesteps = num_timesteps

    @property
    def _call(self) -> CallState:
        return self._calls.get(threading.get_ident(), self._last_call)

    @contextmanager
    def _calling(self, state: CallState) -> Iterator[None]:
        """A callback may call the pipeline again."""
        thread = threading.get_ident()
        outer = self._calls.get(thread)
        self._calls[thread] = self._last_call = state
        try:
            yield
        finally:
            if outer:
                self._calls[thread] = outer
            else:
                del self._calls[thread]
