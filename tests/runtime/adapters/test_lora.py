"""LoRAs change the image as merged weights do, in every key style, and leave no trace."""

import json

import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint
from peft import LoraConfig, get_peft_model
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from ait_diffusion.compile.checkpoint.configs import MODEL_CONFIGS, meta_models
from ait_diffusion.runtime.adapters.lora_keys import ldm_names
from ait_diffusion.runtime.adapters.lora_merge import LoraMerger
from ait_diffusion.runtime.errors import CheckpointError, DeviceMemoryError, RequestError
from ait_diffusion.runtime.options import Options
from tests.support.reference import distance
from tests.support.workflows import CLOSE, SMALL, photo, save_kohya


@pytest.fixture(autouse=True)
def removed(sd15):
    yield
    sd15.pipe.set_loras({})


def weights(pipe):
    return {(name, key): x for name, module in pipe.modules.items() for key, x in module.weights.items()}


@pytest.mark.parametrize("model", ["sd15", "sdxl"], indirect=True)
def test_several_merge_in_place_and_removing_them_restores_every_bit(model, tmp_path):
    first, second = model.lora(0), dict(list(model.lora(1, rank=2).items())[::3])
    files = (
        save_kohya(first, tmp_path / "a.safetensors", alpha=1.5),
        save_kohya(second, tmp_path / "b.safetensors"),
    )
    options = dict(control_image=photo()) if model.controlnet else {}
    plain = model.generate(**options)
    before = {key: (x.data_ptr(), x.clone()) for key, x in weights(model.pipe).items()}

    model.pipe.set_loras({files[0]: 0.8, files[1]: -0.5})
    image = model.assert_matches(reference=model.merged((first, 0.4), (second, -0.5)), **options)
    assert distance(image, plain) > 20 * CLOSE
    model.pipe.set_loras({files[1]: 1})
    model.assert_matches(reference=model.merged((second, 1)), **options)
    model.pipe.set_loras({})

    for key, x in weights(model.pipe).items():
        assert x.data_ptr() == before[key][0] and torch.equal(x, before[key][1])
    assert np.array_equal(model.generate(**options), plain)


def test_kohya_with_the_original_names_matches_diffusers_own_loader(sdxl, tmp_path):
    layers = {
        key: value
        for key, value in sdxl.lora(0).items()
        if key[0] == "unet" and ("attentions" in key[1] or "resnets" in key[1])
    }
    names = ldm_names([name for _, name in sdxl.lora(0)])
    path = save_kohya(layers, tmp_path / "a.safetensors", alpha=1, rename=names)
    assert "lora_unet_input_blocks_3_1_proj_in.alpha" in load_file(path)
    reference = sdxl.load_reference()
    reference.load_lora_weights(path)
    sdxl.pipe.load_lora("a", path)
    assert distance(sdxl.generate(loras={"a": 1}), sdxl.expected(reference=reference)) < CLOSE


@pytest.mark.parametrize("architecture", ["sd-v1-5", "sdxl"])
def test_the_original_names_at_full_size_are_those_that_diffusers_converts(architecture):
    unet = meta_models(MODEL_CONFIGS[architecture])["unet"]
    tensors = unet.state_dict()
    names = ldm_names([key.rpartition(".")[0] for key in tensors])
    split = {key.rpartition(".")[::2]: tensor for key, tensor in tensors.items()}
    original = {f"model.diffusion_model.{names[layer]}.{kind}": x for (layer, kind), x in split.items()}
    converted = convert_ldm_unet_checkpoint(original, unet.config)
    assert all(converted[key] is tensor for key, tensor in tensors.items())


def test_peft_files_match_the_adapter_that_was_saved(sd15, tmp_path):
    torch.manual_seed(0)
    settings = dict(r=4, lora_alpha=2, init_lora_weights=False)
    config = LoraConfig(**settings, target_modules=["to_q", "to_out.0", "conv1"], alpha_pattern={"conv1": 8})
    reference = sd15.load_reference()
    get_peft_model(reference.unet, config).save_pretrained(tmp_path / "peft")
    sd15.pipe.set_loras({tmp_path / "peft": 1})
    sd15.assert_matches(reference=reference)

    text = LoraConfig(**settings, target_modules=["q_proj", "fc2"], use_rslora=True)
    reference.text_encoder.add_adapter(text)
    reference.save_lora_weights(
        tmp_path / "diffusers",
        unet_lora_layers=get_peft_model_state_dict(reference.unet),
        text_encoder_lora_layers=get_peft_model_state_dict(reference.text_encoder),
        unet_lora_adapter_metadata=json.loads(json.dumps(config.to_dict(), default=list)),
        text_encoder_lora_adapter_metadata=json.loads(json.dumps(text.to_dict(), default=list)),
    )
    sd15.pipe.set_loras({tmp_path / "diffusers": 1})
    assert distance(sd15.assert_matches(reference=reference), sd15.generate(loras={})) > 10 * CLOSE


@pytest.mark.parametrize(
    "style",
    [
        "{part}.{name}.lora_{ab}.weight",
        "{part}.{name}.lora.{half}.weight",
        "{block}.processor.{to}_lora.{half}.weight",
    ],
)
def test_every_key_style_gives_the_same_weights(sd15, tmp_path, style):
    layers = {key: value for key, value in sd15.lora(0).items() if ".to_" in key[1]}
    tensors = {}
    for (part, name), halves in layers.items():
        block, to = name.removesuffix(".0").rsplit(".", 1)
        for ab, half, value in zip("BA", ("up", "down"), halves, strict=True):
            tensors[style.format(part=part, name=name, ab=ab, half=half, block=block, to=to)] = value
    torch.save(tensors, tmp_path / "other.bin")
    sd15.pipe.set_loras({save_kohya(layers, tmp_path / "kohya.safetensors"): 1})
    expected = {key: x.clone() for key, x in weights(sd15.pipe).items()}
    sd15.pipe.set_loras({tmp_path / "other.bin": 1})
    assert all(torch.equal(x, expected[key]) for key, x in weights(sd15.pipe).items())


def test_interleaved_requests_never_see_each_others_loras(sd15, tmp_path):
    for seed, name in enumerate("ab"):
        sd15.pipe.load_lora(name, save_kohya(sd15.lora(seed), tmp_path / f"{name}.safetensors"))
    requests = [SMALL | dict(prompt="a cat", loras=loras) for loras in ({"a": 1}, None, {"b": 0.5, "a": 1})]
    jobs = [sd15.pipe.start(Options.parse(request))[0] for request in requests]
    assert len({job.batch_key for job in jobs}) == 3
    while not jobs[0].done:
        for job in jobs:
            sd15.pipe.step([job])
    for job, request in zip(jobs, requests, strict=True):
        assert np.array_equal(sd15.pipe.finish(job).image, sd15.pipe(**request).images[0])
    with pytest.raises(RequestError, match=r"(?s)no LoRA named c.*a, b"):
        sd15.generate(loras={"c": 1})
    with pytest.raises(RequestError, match="loras"):
        sd15.generate(loras={str(tmp_path / "a.safetensors"): 1})


def test_a_swap_that_runs_out_of_memory_half_way_leaves_no_trace(sd15, tmp_path, monkeypatch):
    plain, change, calls = sd15.generate(), LoraMerger._change, iter(range(30))

    def failing(*args):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError("full")
        return change(*args)

    monkeypatch.setattr(LoraMerger, "_change", failing)
    with pytest.raises(DeviceMemoryError):
        sd15.pipe.set_loras({save_kohya(sd15.lora(0), tmp_path / "a.safetensors"): 1})
    assert np.array_equal(sd15.generate(), plain)


KEY = "lora_unet_mid_block_attentions_0_proj_in"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t | {"lora_unet_nowhere.lora_up.weight": torch.zeros(1)},
            r"(?s)1 of its .* keys match no.*remove",
        ),
        (lambda t: t | {f"{KEY}.novel_scale": torch.zeros(1)}, r"(?s)unknown kind.*novel_scale"),
        (lambda t: t | {f"{KEY}.dora_scale": torch.zeros(3)}, r"dora_scale \[3\]"),
        (lambda t: t | {f"{KEY}.hada_w1_a": torch.zeros(3, 3)}, "no one kind"),
        (
            lambda t: t | {f"{KEY}.lora_down.weight": torch.zeros(3, 5)},
            r"(?s)does not fit.*down \[3, 5\], up",
        ),
        (lambda t: {k: v for k, v in t.items() if k != f"{KEY}.lora_up.weight"}, "lacks a LoRA's up tensor"),
        (lambda t: t | {f"{KEY}.lora_up.weight": t[f"{KEY}.lora_up.weight"] * torch.nan}, "bad.* not finite"),
        (lambda t: t | {f"{KEY}.alpha": torch.zeros(2)}, "alpha"),
        (lambda t: {"emb_params": torch.zeros(1, 32)}, "is not a LoRA"),
    ],
)
def test_a_lora_that_does_not_fit_is_refused_and_changes_nothing(sd15, tmp_path, change, message):
    good = save_kohya(sd15.lora(0), tmp_path / "good.safetensors")
    save_file(change(load_file(good)), tmp_path / "bad.safetensors")
    plain = sd15.generate(num_inference_steps=1)
    with pytest.raises(CheckpointError, match=message):
        sd15.pipe.set_loras({good: 1, tmp_path / "bad.safetensors": 1})
    assert np.array_equal(sd15.generate(num_inference_steps=1), plain)
