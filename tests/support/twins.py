"""A diffusers pipeline and its compiled twin, which get the same arguments."""

import copy
import inspect
from functools import cached_property

import diffusers
import numpy as np
import pytest
import torch

from ait_diffusion import compile_pipeline
from ait_diffusion.api import carry_over
from ait_diffusion.compile.checkpoint.seeded import (
    narrowed,
    write_seeded,
    write_seeded_controlnet,
    write_seeded_ip_adapter,
)
from tests.support.eager import compile_eager
from tests.support.reference import distance
from tests.support.workflows import CLOSE

SIZE = dict(width=64, height=48)


def seeded(*seeds):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return generators if len(seeds) > 1 else generators[0]


def two_levels(config):
    """Only the UNet's first and last, since it is built in up to four variants."""
    config = narrowed(config)
    unet = config["unet"] | dict(block_out_channels=[32, 64], transformer_layers_per_block=1)
    for name in ("down_block_types", "up_block_types"):
        kinds = unet.get(name) or inspect.signature(diffusers.UNet2DConditionModel).parameters[name].default
        unet[name] = [kinds[0], kinds[-1]]
    return config | {"unet": unet}


class Twins:
    """A narrow model with any ControlNets and IP-Adapter, built once, in every task's pipeline."""

    def __init__(self, architecture, folder, is_compiled=False, *, controlnets=0, ip_adapter=None):
        self.folder, self.is_compiled, self.is_xl = folder, is_compiled, architecture == "sdxl"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("ait_diffusion.compile.checkpoint.seeded.narrowed", two_levels)
            self._write(architecture, folder, controlnets, ip_adapter)

    def _write(self, architecture, folder, controlnets, ip_adapter):
        self.checkpoint = write_seeded(architecture, folder / architecture, narrow=True)
        self.controlnets = [
            write_seeded_controlnet(architecture, folder / f"control{n}", narrow=True, seed=n)
            for n in range(controlnets)
        ]
        self.ip_adapter = ip_adapter and write_seeded_ip_adapter(
            architecture, folder / "adapter.safetensors", plus=ip_adapter == "plus", narrow=True
        )

    def load(self):
        """The model alone."""
        pipe = diffusers.DiffusionPipeline.from_pretrained(self.checkpoint)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    @cached_property
    def plain(self):
        return self.load()

    @cached_property
    def adapted(self):
        pipe = self.load()
        if self.ip_adapter:
            pipe.load_ip_adapter(str(self.folder), subfolder="", weight_name=self.ip_adapter.name)
        return pipe

    @cached_property
    def nets(self):
        nets = [diffusers.ControlNetModel.from_pretrained(folder) for folder in self.controlnets]
        return nets if len(nets) > 1 else nets[0]

    def theirs(self, task="", *, control=False, image_prompt=False):
        base = self.adapted if image_prompt else self.plain
        parts = base.components | {"scheduler": copy.deepcopy(base.scheduler)}
        parts |= {"controlnet": self.nets} if control else {}
        parts |= {} if self.is_xl else {"requires_safety_checker": False}
        name = f"StableDiffusion{'XL' * self.is_xl}{'ControlNet' * control}{task}Pipeline"
        pipe = getattr(diffusers, name)(**parts)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def compile(self, pipe, **options):
        options = (
            dict(batch_size=2, width=(32, 128), height=(32, 128), device="cpu", backend="inductor") | options
        )
        return (compile_pipeline if self.is_compiled else compile_eager)(pipe, **options)

    @cached_property
    def _built(self):
        whole = self.theirs(control=bool(self.controlnets), image_prompt=True)
        return self.compile(whole, out=self.folder / "bundle")

    def pair(self, task="", **features):
        """diffusers' pipeline, and ours as `compile_pipeline` leaves it for that one, on one bundle."""
        theirs, ours = self.theirs(task, **features), self._built
        ours.unload_lora_weights()
        ours.set_loras({})
        carry_over(theirs, ours)
        return theirs, ours


def assert_same(pair, *args, seeds=(7,), **named):
    """Call both alike. They must give the same images, and leave their generators in the same state."""
    defaults = dict(num_inference_steps=4, output_type="np") | (
        {} if args or "prompt_embeds" in named else {"prompt": "a cat"}
    )
    if "width" in inspect.signature(pair[0].__call__).parameters:
        defaults |= SIZE
    results, states = [], []
    for pipe in pair:
        generator = seeded(*seeds)
        results.append(pipe(*args, **defaults | named, generator=generator).images)
        states.append(
            torch.cat([each.get_state() for each in (generator if len(seeds) > 1 else [generator])])
        )
    assert type(results[0]) is type(results[1]) and len(results[0]) == len(results[1])
    if named.get("output_type") == "latent":
        assert (results[0] - results[1]).norm() < 1e-4 * results[0].norm()
    else:
        assert max(distance(*images) for images in zip(*results, strict=True)) < CLOSE
    assert torch.equal(*states)
    return results[1]


def differ(first, second):
    return distance(np.asarray(first), np.asarray(second)) > 4 * CLOSE
