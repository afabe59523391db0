"""What programs do to a pipeline between calls, done alike to diffusers' and to ours."""

import inspect

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from ait_diffusion.runtime.errors import CheckpointError, RequestError, UnsupportedError
from tests.support.eager import load_eager
from tests.support.twins import SIZE, assert_same, differ, seeded
from tests.support.workflows import photo

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Already found a `peft_config`")


def write_lora(pipe, path, seed):
    """For the attention layers of the UNet and the text encoder, as diffusers saves one."""
    generator, tensors = seeded(seed), {}
    for part in ("unet", "text_encoder"):
        for name, layer in getattr(pipe, part).named_modules(prefix=part):
            if name.endswith(("to_q", "to_v", "to_out.0", "q_proj", "k_proj", "v_proj", "out_proj")):
                rows, columns = layer.weight.shape
                tensors[f"{name}.lora_A.weight"] = (
                    torch.randn(3, columns, generator=generator) * columns**-0.5
                )
                tensors[f"{name}.lora_B.weight"] = torch.randn(rows, 3, generator=generator) * 0.3
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    return path


def test_lora_methods_in_the_orders_that_programs_use(sd, tmp_path):
    theirs, ours = sd.load(), sd.pair()[1]
    ink, oil = (
        write_lora(theirs, tmp_path / f"{name}/{name}.safetensors", n)
        for n, name in enumerate(["ink", "oil"])
    )
    steps = [
        lambda pipe: pipe.load_lora_weights(ink.parent, weight_name=ink.name, adapter_name="ink"),
        lambda pipe: pipe.load_lora_weights(load_file(oil)),
        lambda pipe: pipe.set_adapters(["ink", "default_1"], adapter_weights=[0.5, 1.2]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.delete_adapters("default_1"),
        lambda pipe: pipe.fuse_lora(lora_scale=2.0),
        lambda pipe: pipe.unfuse_lora(),
        lambda pipe: (pipe.set_adapters("ink"), pipe.fuse_lora(lora_scale=0.7), pipe.unload_lora_weights()),
        lambda pipe: pipe.load_lora_weights(str(oil)),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    before = assert_same((theirs, ours), num_inference_steps=2)
    for number, step in enumerate(steps):
        step(theirs), step(ours)
        assert ours.get_active_adapters() == theirs.get_active_adapters(), number
        assert ours.get_list_adapters() == theirs.get_list_adapters(), number
        image = assert_same((theirs, ours), num_inference_steps=2)
        assert differ(image, before) == (number != 7), number  # Unfusing keeps the scale.
        before = image
        if number in (2, 9):
            assert differ(
                assert_same((theirs, ours), num_inference_steps=2, cross_attention_kwargs={"scale": 0.3}),
                image,
            )
            theirs._lora_scale = 1.0  # diffusers would apply the last call's to the next LoRA's text encoder.


def test_a_loaded_lora_can_be_tagged_and_mistakes_are_named(sd, tmp_path, monkeypatch):
    theirs, pipe = sd.pair()
    path, options = (
        write_lora(theirs, tmp_path / "ink.safetensors", 0),
        dict(seed=0, num_inference_steps=2, **SIZE),
    )
    pipe.load_lora_weights(tmp_path, adapter_name="ink")
    tagged = pipe("a cat <lora:ink:0.4>", **options).images[0]
    pipe.set_adapters("ink", 0.4)
    assert tagged.tobytes() == pipe("a cat", **options).images[0].tobytes()
    with pytest.raises(RequestError, match="already loaded"):
        pipe.load_lora_weights(path, adapter_name="ink")
    with pytest.raises(UnsupportedError, match="no weights by block"):
        pipe.set_adapters("ink", {"unet": 1})
    with pytest.raises(CheckpointError, match="no file nobody/nothing, and it cannot be downloaded"):
        pipe.load_lora_weights("nobody/nothing")
    pipe.unload_lora_weights()
    for call in (lambda: pipe.set_adapters("ink"), lambda: pipe("<lora:ink>")):
        with pytest.raises(RequestError, match="no LoRA named ink"):
            call()


def test_an_assigned_scheduler_is_used_with_what_the_program_does_to_it(sd):
    class Halved(diffusers.EulerDiscreteScheduler):
        divisor = 2

        def scale_model_input(self, sample, timestep):
            return super().scale_model_input(sample, timestep) / self.divisor

    pair = sd.pair()
    images = [assert_same(pair)]
    for change in (
        lambda pipe: setattr(pipe, "scheduler", Halved.from_config(pipe.scheduler.config)),
        lambda pipe: setattr(pipe.scheduler, "divisor", 0.3),
        lambda pipe: pipe.scheduler.register_to_config(prediction_type="v_prediction"),
        lambda pipe: pipe.scheduler.alphas_cumprod.pow_(0.5),
    ):
        list(map(change, pair))
        images.append(assert_same(pair))
    assert all(map(differ, images, images[1:]))
    with pytest.raises(RequestError, match="takes a diffusers scheduler"):
        pair[1].scheduler = "euler"


def test_reading_the_scheduler_of_a_loaded_bundle_changes_nothing(sd15):
    pipe, options = load_eager(sd15.bundle), dict(image=photo(), seed=7, num_inference_steps=4)
    before = pipe("a cat", **options).images[0]
    assert isinstance(pipe.scheduler, diffusers.PNDMScheduler)
    assert pipe("a cat", **options).images[0] == before  # With its parameters.
    pipe.scheduler.register_to_config(prediction_type="v_prediction")
    assert differ(pipe("a cat", **options).images[0], before)


def test_devices_and_memory_switches(sd):
    theirs, pipe = pair = sd.pair()
    assert (
        pipe.to("cpu") is pipe.to(torch.device("cpu"), torch.float32) is pipe.to(device=pipe.device) is pipe
    )
    assert (pipe.device, pipe.dtype, pipe.vae_scale_factor) == (
        theirs.device,
        theirs.dtype,
        theirs.vae_scale_factor,
    )
    for wanted in ("cuda", torch.float16):
        with pytest.raises(UnsupportedError, match="give compile_pipeline"):
            pipe.to(wanted)
    (
        pipe.enable_attention_slicing("max"),
        pipe.enable_model_cpu_offload(),
        pipe.enable_xformers_memory_efficient_attention(),
    )
    pipe.safety_checker, pipe.requires_safety_checker = None, False
    assert_same(pair)


def test_anything_else_read_or_assigned_is_an_error_that_says_what_to_do(sd, xl):
    for theirs, pipe in (sd.pair("Inpaint", control=True), xl.pair()):
        public = {name for name in (*dir(type(theirs)), *vars(theirs)) if not name.startswith("_")}
        absent = {name for name in public if not hasattr(pipe, name)}
        assert {"unet", "vae", "enable_freeu", "tokenizer"} <= absent
        for name in absent:
            with pytest.raises(UnsupportedError, match=rf"(?s)pipe\.{name} cannot be read.*fix:"):
                getattr(pipe, name)
        for name in [
            *absent,
            "device",
            "dtype",
            "image_processor",
            "guidance_scale",
            "shceduler",
            "_guidance_scale",
        ]:
            with pytest.raises(UnsupportedError, match="fix:"):
                setattr(pipe, name, None)
        assert "unet" not in dict(inspect.getmembers(pipe))
