"""Single files, --vae, --controlnet and --prediction-type, offline, and the files that are refused."""

import gzip
import os
import shutil

import diffusers
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from ait_diffusion.compile.checkpoint import configs, seeded, single_file
from ait_diffusion.compile.checkpoint import tokenizer as tokenizer_module
from ait_diffusion.compile.checkpoint.resolve import resolve
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.settings import Settings, make_target
from ait_diffusion.compile.verify.modules import verify_bundle
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import BuildError, CheckpointError
from tests.support.eager import build_eager, load_eager, use_eager
from tests.support.editing import edit_json
from tests.support.reference import distance
from tests.support.single_files import controlnet_tensors, model_tensors, vae_tensors
from tests.support.workflows import CLOSE, SMALL, photo, save_kohya

NARROW = {name: seeded.narrowed(spec) for name, spec in configs.MODEL_CONFIGS.items()}


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Narrow families, and an open-clip-torch with no merges, as the narrow tokenizer has none."""
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(configs, "MODEL_CONFIGS", NARROW)
    (package := tmp_path / "site/open_clip").mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError('only its data file is wanted')")
    (package / "bpe_simple_vocab_16e6.txt.gz").write_bytes(gzip.compress(b"#version: 0.2\n"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    return package


def same_weights(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    return found.keys() == expected.keys() and all(torch.equal(found[key], expected[key]) for key in expected)


@pytest.mark.parametrize("model", ["sd15", "sd21", "sdxl", "inpainting"], indirect=True)
def test_a_single_file_gives_the_folders_networks(model, offline, tmp_path):
    save_file(model_tensors(model.reference), path := tmp_path / "My Model (v2).safetensors")
    kind = model.reference.scheduler.config.prediction_type
    checkpoint = resolve(str(path), prediction_type=None if kind == "epsilon" else kind)
    family_of(checkpoint).check()
    assert checkpoint.name == "My-Model-v2" and checkpoint.scheduler_config()["prediction_type"] == kind
    pipe = checkpoint.pipeline()
    for part in checkpoint.files:
        assert same_weights(getattr(pipe, part), getattr(model.reference, part)), part
    if model.reference.unet.config.in_channels == 4:
        assert distance(model.expected("a cat!", pipe), model.expected("a cat!")) < CLOSE / 10


def test_pickled_files_with_a_vae_controlnet_lora_and_inversion_build_and_verify(
    sd21, offline, tmp_path, monkeypatch
):
    reference, controlnet = (
        sd21.merged(((lora := sd21.lora(0)), 0.5)),
        diffusers.ControlNetModel.from_pretrained(sd21.controlnet),
    )
    reference.vae.decoder.conv_out.weight.data *= -1
    reference.scheduler.register_to_config(prediction_type="epsilon")
    torch.save({"state_dict": model_tensors(sd21.reference), "global_step": 1}, tmp_path / "model.ckpt")
    torch.save({"state_dict": vae_tensors(reference.vae)}, tmp_path / "other.vae.pt")
    torch.save(controlnet_tensors(controlnet, reference.unet), tmp_path / "control.pth")
    save_file({"emb_params": torch.ones(2, 32).cumsum(1) / 32}, word := tmp_path / "toy.safetensors")
    reference.load_textual_inversion(str(word), "toy")
    bundle = build_eager(
        tmp_path / "model.ckpt",
        tmp_path / "bundle",
        vae=str(tmp_path / "other.vae.pt"),
        controlnet=str(tmp_path / "control.pth"),
        prediction_type="epsilon",
        vae_encoder=False,
        loras={"style": save_kohya(lora, tmp_path / "lora.safetensors", alpha=1.5)},
        inversions=((None, word),),
    )
    pipe, options = load_eager(bundle), dict(control_image=photo())
    image = pipe("a toy", output_type="np", loras={"style": 1}, **SMALL | options).images
    assert distance(image, sd21.expected("a toy", reference, **options)) < CLOSE
    assert f"--prediction-type epsilon --vae {tmp_path}/other.vae.pt" in pipe.bundle.build_command()
    with pytest.raises(ValueError, match="--no-vae-encoder"):
        pipe("a cat", image=photo())
    use_eager(monkeypatch)
    assert verify_bundle(Bundle.open(bundle), None, None).keys() == {
        "unet",
        "vae",
        "clip",
        "control",
        "controlnet",
        "unet_control",
        "picture",
    }


def test_what_a_file_says_it_predicts_is_used(sd15, sd21, offline, tmp_path):
    save_file(
        model_tensors(sd15.reference) | {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)},
        tmp_path / "v.safetensors",
    )
    config = resolve(str(tmp_path / "v.safetensors")).scheduler_config()
    assert (config["prediction_type"], config["rescale_betas_zero_snr"]) == ("v_prediction", True)
    save_file(model_tensors(sd21.reference), path := tmp_path / "2.safetensors")
    with pytest.raises(CheckpointError, match="--prediction-type v_prediction"):
        resolve(str(path))
    save_file(model_tensors(sd21.reference), path, metadata={"modelspec.prediction_type": "v"})
    assert resolve(str(path)).scheduler_config()["prediction_type"] == "v_prediction"


def test_the_vocabulary_comes_from_open_clip_or_else_the_hubs_cache(sd15, offline, tmp_path, monkeypatch):
    (offline / "bpe_simple_vocab_16e6.txt.gz").write_bytes(gzip.compress(b"#version: 0.2\nc a\nca t</w>\n"))
    tokenizer = tokenizer_module.installed_tokenizer("!")
    assert tokenizer("cat").input_ids == [514, 513, 515] and tokenizer.pad_token_id == 0

    monkeypatch.setattr(tokenizer_module, "installed_tokenizer", lambda _: None)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    save_file(model_tensors(sd15.reference), path := tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"(?s)has no tokenizer.*open-clip-torch"):
        resolve(str(path))
    repo = tmp_path / "hub" / f"models--{single_file.VOCABULARY_REPO.replace('/', '--')}"
    for folder in (repo / "refs", snapshot := repo / "snapshots" / ("a" * 40) / "tokenizer"):
        folder.mkdir(parents=True)
    (repo / "refs/main").write_text("a" * 40)
    tokenizer.backend_tokenizer.model.save(str(snapshot))
    folder = resolve(str(path)).folder / "tokenizer"
    assert type(tokenizer).from_pretrained(folder)("cat").input_ids == [514, 513, 515]


class Command:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def without(prefix):
    return lambda tensors, path: save_file(
        {k: v for k, v in tensors.items() if not k.startswith(prefix)}, path
    )


def cut_short(tensors, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    os.truncate(path, path.stat().st_size // 2)


def holding(*keys):
    return lambda _, path: save_file({key: torch.zeros(1, 4) for key in keys}, path)


FIRST = "model.diffusion_model.input_blocks.0.0.weight"
BAD_FILES = {
    "cut.safetensors": (cut_short, "cut short"),
    "cut.ckpt": (cut_short, "cut short"),
    "page.ckpt": (lambda _, path: path.write_text("<!DOCTYPE html>"), "a web page"),
    "lfs.safetensors": (
        lambda _, path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "Git LFS",
    ),
    "code.ckpt": (lambda _, path: torch.save({"state_dict": Command()}, path), "more than weights"),
    "lora.safetensors": (holding("lora_unet_conv_in.lora_up.weight"), r"(?s)is a LoRA, not a model.*--lora"),
    "vae.safetensors": (holding("decoder.conv_in.weight"), "is a VAE"),
    "control.safetensors": (holding("control_model.input_hint_block.0.weight"), "is a ControlNet"),
    "flux.safetensors": (holding("double_blocks.0.img_attn.qkv.weight"), "Flux"),
    "refiner.safetensors": (holding(FIRST, "model.diffusion_model.label_emb.0.0.weight"), "refiner"),
    "no-text.safetensors": (without("cond_stage_model."), "no text encoder"),
    "no-vae.safetensors": (without("first_stage_model."), r"(?s)weights of this vae.*--vae"),
    "no-middle.safetensors": (without("model.diffusion_model.middle_block."), "weights of this unet"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_file_that_is_no_model_says_what_it_is_before_any_work(sd15, offline, tmp_path, monkeypatch, name):
    write, message = BAD_FILES[name]
    write(model_tensors(sd15.reference), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        resolve(name)
    assert not (tmp_path / "ran").exists()


def test_a_vae_comes_from_a_folder_or_a_diffusers_file_and_must_be_of_the_family(sd15, sd21, sdxl, tmp_path):
    vae = sd15.load_reference().vae
    vae.decoder.conv_out.weight.data *= -1
    vae.save_pretrained(tmp_path / "vae")
    alone = shutil.copy(tmp_path / "vae/diffusion_pytorch_model.safetensors", tmp_path / "alone.safetensors")
    for given in (tmp_path / "vae", alone):
        assert same_weights(resolve(str(sd15.checkpoint), vae=str(given)).load("vae"), vae)
    for given, message in {
        sdxl.checkpoint: "another family",
        sd21.controlnet: "is a ControlNetModel",
        "x.pt": "no vae",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            resolve(str(sd15.checkpoint), vae=str(given))


@pytest.mark.parametrize("block", ["original", "diffusers"])
@pytest.mark.parametrize("layers", ["q k v proj_out", "query key value proj_attn", "to_q to_k to_v to_out.0"])
def test_a_vae_file_can_mix_the_names_of_its_attention(sd15, tmp_path, block, layers):
    vae = sd15.reference.vae
    tensors = vae_tensors(vae) if block == "original" else vae.state_dict()
    usual = "q k v proj_out" if block == "original" else "to_q to_k to_v to_out.0"
    for old, new in zip(usual.split(), layers.split(), strict=True):
        tensors = {key.replace(f".{old}.", f".{new}."): value for key, value in tensors.items()}
    save_file(tensors, path := tmp_path / "vae.safetensors")
    assert same_weights(resolve(str(sd15.checkpoint), vae=str(path)).load("vae"), vae)


def test_unsupported_models_and_controlnets_are_named(sd15, sdxl, sd21, tmp_path):
    with pytest.raises(CheckpointError, match="its block_out_channels is"):
        family_of(resolve(str(sd15.checkpoint), controlnet=sdxl.controlnet)).check()
    shuffle = shutil.copytree(sd21.controlnet, tmp_path / "shuffle")
    edit_json(shuffle / "config.json", lambda fields: fields.update(global_pool_conditions=True))
    with pytest.raises(CheckpointError, match="shuffle model"):
        family_of(resolve(str(sd15.checkpoint), controlnet=str(shuffle))).check()
    other = shutil.copytree(sd15.checkpoint, tmp_path / "other")
    edit_json(
        other / "model_index.json", lambda fields: fields.update(_class_name="StableDiffusionUpscalePipeline")
    )
    with pytest.raises(CheckpointError, match="it is a StableDiffusionUpscalePipeline"):
        family_of(resolve(str(other))).check()


def test_only_a_vae_that_overflows_is_in_bf16_and_an_old_gpu_is_refused_for_it(sdxl, tmp_path):
    def precision(arch, **changes):
        checkpoint = resolve(str(sdxl.checkpoint), **changes)
        target = make_target(Settings("", arch=arch), checkpoint)
        return family_of(checkpoint).components(target)["vae"].target.dtype

    fixed = shutil.copytree(sdxl.checkpoint / "vae", tmp_path / "vae")
    edit_json(fixed / "config.json", lambda fields: fields.update(force_upcast=False))
    assert (precision("sm_80"), precision("sm_75", vae=str(fixed))) == (torch.bfloat16, torch.float16)
    with pytest.raises(BuildError, match="cannot be built for sm_75"):
        precision("sm_75")
