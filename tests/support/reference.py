"""What diffusers generates, which is what the compiled pipeline must generate."""

import diffusers
import numpy as np
import torch

# Stated here, and not taken from the runtime, so that a wrong entry there fails a test.
SCHEDULERS = {
    None: (None, {}),
    "pndm": ("PNDMScheduler", {}),
    "ddim": ("DDIMScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "dpm++2m": ("DPMSolverMultistepScheduler", {}),
    "dpm++2m-karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "lcm": ("LCMScheduler", {}),
}
KARRAS, SDE = {"use_karras_sigmas": True}, {"algorithm_type": "sde-dpmsolver++"}
MORE_SCHEDULERS = {
    "ddpm": ("DDPMScheduler", {}),
    "deis": ("DEISMultistepScheduler", {}),
    "tcd": ("TCDScheduler", {}),
    "euler-karras": ("EulerDiscreteScheduler", KARRAS),
    "heun": ("HeunDiscreteScheduler", {}),
    "heun-karras": ("HeunDiscreteScheduler", KARRAS),
    "lms": ("LMSDiscreteScheduler", {}),
    "lms-karras": ("LMSDiscreteScheduler", KARRAS),
    "dpm2": ("KDPM2DiscreteScheduler", {}),
    "dpm2-karras": ("KDPM2DiscreteScheduler", KARRAS),
    "dpm2-a": ("KDPM2AncestralDiscreteScheduler", {}),
    "dpm2-a-karras": ("KDPM2AncestralDiscreteScheduler", KARRAS),
    "dpm++sde": ("DPMSolverSinglestepScheduler", SDE | {"lower_order_final": True}),
    "dpm++sde-karras": ("DPMSolverSinglestepScheduler", SDE | KARRAS | {"lower_order_final": True}),
    "dpm++2m-sde": ("DPMSolverMultistepScheduler", SDE),
    "dpm++2m-sde-karras": ("DPMSolverMultistepScheduler", SDE | KARRAS),
    "dpm++3m-sde": ("DPMSolverMultistepScheduler", SDE | {"solver_order": 3}),
    "dpm++3m-sde-karras": ("DPMSolverMultistepScheduler", SDE | KARRAS | {"solver_order": 3}),
}


class DiffusersReference:
    def __init__(self, checkpoint, device="cpu", dtype=torch.float32):
        self.pipe = diffusers.DiffusionPipeline.from_pretrained(checkpoint, dtype=dtype).to(device)
        self.pipe.set_progress_bar_config(disable=True)
        self.own = self.pipe.scheduler

    def __call__(self, prompt, *, seed, scheduler=None, output_type="np", **options):
        name, settings = SCHEDULERS[scheduler]
        kind = getattr(diffusers, name) if name else type(self.own)
        self.pipe.scheduler = kind.from_config(self.own.config, **settings)
        count = (1 if isinstance(prompt, str) else len(prompt)) * options.get("num_images_per_prompt", 1)
        generators = [torch.Generator("cpu").manual_seed(seed + number) for number in range(count)]
        return self.pipe(prompt, generator=generators, output_type=output_type, **options).images


def distance(first, second):
    """The mean difference, in levels of 255, of two PIL images or two arrays of values from 0 to 1."""
    first, second = np.asarray(first), np.asarray(second)
    assert first.shape == second.shape
    first, second = (x.astype(float) * (1 if x.dtype == np.uint8 else 255) for x in (first, second))
    return np.abs(first - second).mean()
