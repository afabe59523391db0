"""Every kind of LoRA that the trainers write gives the image of the model that was trained."""

import copy
import json
import logging
import math

import lycoris.kohya
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from ait_diffusion.compile.backends.aitemplate.legalize import legalize
from ait_diffusion.compile.checkpoint.resolve import resolve
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.settings import Settings, make_target
from ait_diffusion.runtime.adapters.lora_file import save_adapter
from ait_diffusion.runtime.adapters.lora_keys import ldm_names
from ait_diffusion.runtime.errors import CheckpointError, ModuleError, RequestError
from ait_diffusion.runtime.parameters import KEY
from tests.support.eager import load_eager
from tests.support.editing import edit_weights
from tests.support.reference import distance
from tests.support.workflows import CLOSE, SMALL, Model, mask, photo, save_kohya

logging.getLogger("LyCORIS").setLevel(logging.ERROR)
LYCORIS = {
    "locon": dict(algo="locon"),
    "locon with a core": dict(algo="locon", use_tucker=True),
    "dora on outputs": dict(algo="locon", dora_wd=True, wd_on_output=True),
    "dora on inputs": dict(algo="locon", dora_wd=True, wd_on_output=False),
    "loha": dict(algo="loha"),
    "loha with cores and dora": dict(algo="loha", use_tucker=True, dora_wd=True),
    "lokr": dict(algo="lokr", factor=2),
    "lokr of four factors": dict(algo="lokr", decompose_both=True, use_tucker=True, dim=1),
    "lokr of whole matrices": dict(algo="lokr", full_matrix=True),
    "norms": dict(algo="locon", train_norm=True),
    "full": dict(algo="full", train_norm=True),
    "glora": dict(algo="glora"),
    "ia3": dict(algo="ia3"),
    "oft": dict(algo="diag-oft", constraint=1e-2),
    "boft": dict(algo="boft", rescaled=True),
}


@pytest.fixture(autouse=True)
def removed(sd15):
    yield
    sd15.pipe.set_loras({})


def noise(like, seed, size=0.1):
    return size * torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


def saved(tensors, path):
    save_file({key: value.detach().clone().contiguous() for key, value in tensors.items()}, path)
    return path


def assert_gives(model, path, reference, scale=1, **options):
    """Both from the file, and from the copy of it that a bundle or an archive would hold."""
    model.pipe.set_loras({})
    plain, expected = model.generate(**options), model.expected(reference=reference, **options)
    assert distance(plain, expected) > 10 * CLOSE
    save_adapter(model.pipe._registry.read(path), held := path.with_name("held.safetensors"))
    for file in (path, held):
        model.pipe.set_loras({file: scale})
        assert distance(model.generate(**options), expected) < CLOSE
    model.pipe.set_loras({})
    assert np.array_equal(model.generate(**options), plain)


@pytest.fixture
def preset(tmp_path):
    """Every layer. LyCORIS's own "full" names the time embedding twice, and then refuses itself."""
    (path := tmp_path / "preset.toml").write_text("""
        enable_conv = true
        unet_target_module = ["Transformer2DModel", "ResnetBlock2D", "Downsample2D", "Upsample2D"]
        unet_target_name = ["conv_in", "conv_out", "time_embedding.linear_1", "time_embedding.linear_2"]
        text_encoder_target_module = ["CLIPAttention", "CLIPMLP"]
        text_encoder_target_name = []
    """)
    return str(path)


@pytest.mark.parametrize("name", LYCORIS)
def test_what_lycoris_saves_gives_the_network_that_it_trained(sd15, name, preset, tmp_path):
    reference, settings = sd15.load_reference(), dict(dim=4, preset=preset) | LYCORIS[name]
    dim = settings.pop("dim")
    network = lycoris.kohya.create_network(
        1, dim, 2, None, reference.text_encoder, reference.unet, conv_dim=dim, conv_alpha=2, **settings
    )
    network.apply_to(reference.text_encoder, reference.unet, True, True)
    for seed, parameter in enumerate(network.parameters()):
        parameter.data += noise(parameter, seed, 0.01 if name == "full" else 0.1)
    assert_gives(sd15, saved(network.eval().state_dict(), tmp_path / "a.safetensors"), reference)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=4, lora_alpha=2, use_dora=True),
        peft.LoraConfig(r=4, lora_alpha=2, lora_bias=True),
        peft.LoHaConfig(r=4, alpha=2, use_effective_conv2d=True),
        peft.LoKrConfig(r=4, alpha=2),
    ],
    ids=["dora", "bias", "loha", "lokr"],
)
def test_so_does_what_peft_saves(sd15, config, tmp_path):
    reference, config = sd15.load_reference(), copy.copy(config)
    config.target_modules = ["to_out.0", "conv1", "proj_out", "net.2"]
    wrapped = peft.get_peft_model(reference.unet, config).eval()
    for seed, parameter in enumerate(p for p in wrapped.parameters() if p.requires_grad):
        parameter.data += noise(parameter, seed, 0.2)
    wrapped.save_pretrained(tmp_path)
    assert_gives(sd15, tmp_path / "adapter_model.safetensors", reference)


def dora(model, reference, parts=("unet", "text_encoder", "text_encoder_2"), scale=1.0):
    """A DoRA of every linear and convolution layer, also merged into `reference` as the WebUI does."""
    tensors = {}
    for (part, name), (up, down) in model.lora(0).items():
        if part in parts:
            weight = getattr(reference, part).get_submodule(name).weight.data
            rows, magnitude = weight.flatten(1), 1.2 * weight.flatten(1).norm(dim=1)
            direction = rows + up.flatten(1) @ down.flatten(1)
            rows.lerp_(direction * (magnitude / direction.norm(dim=1))[:, None], scale)
            roles = {"lora_A.weight": down, "lora_B.weight": up, "dora_scale": magnitude}
            tensors |= {f"{part}.{name}.{role}": tensor for role, tensor in roles.items()}
    return tensors


@pytest.mark.parametrize("model", ["sd21", "sdxl"], indirect=True)
def test_a_dora_of_every_layer_at_part_strength_after_another_lora(model, tmp_path):
    reference = model.load_reference()
    path = saved(dora(model, reference, scale=0.6), tmp_path / "a.safetensors")
    assert_gives(model, path, reference, 0.6)
    model.pipe.set_loras({save_kohya(model.lora(1), tmp_path / "other.safetensors"): 1})
    model.pipe.set_loras({path: 0.6})  # It must start from the checkpoint's weights, not from those merged.
    model.assert_matches(reference=reference)
    model.pipe.set_loras({})


def differences(reference, prefixes):
    """As ComfyUI's extractor writes them: of every parameter, norms and biases included."""
    tensors = {}
    for part, prefix in prefixes.items():
        parameters = dict(getattr(reference, part).named_parameters())
        names = ldm_names([name.rpartition(".")[0] for name in parameters])
        for seed, (name, parameter) in enumerate(parameters.items()):
            layer, _, kind = name.rpartition(".")
            layer = names.get(layer, layer if "text_" in layer else f"text_model.{layer}")
            diff = tensors[f"{prefix}{layer}.diff{'_b' if kind == 'bias' else ''}"] = noise(
                parameter, seed, 0.02
            )
            parameter.data += diff
    return tensors


def test_comfyuis_full_difference_of_sdxl(sdxl, tmp_path):
    reference = sdxl.load_reference()
    encoders = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
    prefixes = {part: f"text_encoders.{name}.transformer." for part, name in encoders.items()}
    tensors = differences(reference, prefixes | {"unet": "diffusion_model."})
    tensors["text_encoders.clip_l.transformer.text_projection.diff"] = torch.ones(32, 32)  # It is never run.
    assert_gives(sdxl, saved(tensors, tmp_path / "a.safetensors"), reference)


def test_a_norm_whose_gain_is_zero_loses_nothing(tmp_path):
    model = Model("sd-v1-5", tmp_path)
    edit_weights(
        model.checkpoint / "unet/diffusion_pytorch_model.safetensors",
        lambda name, tensor: "transformer_blocks.0.norm" in name and "weight" in name and tensor[::2].zero_(),
    )
    reference = model.load_reference()
    tensors = differences(reference, {"unet": "diffusion_model."})
    assert_gives(model, saved(tensors, tmp_path / "a.safetensors"), reference)


def test_every_weight_can_be_unpacked_from_aitemplates_layouts(sd15):
    checkpoint = resolve(str(sd15.checkpoint))
    unet = family_of(checkpoint).components(make_target(Settings("", device="cpu"), checkpoint))["unet"]
    parameters = dict(unet.load().named_parameters())
    shapes = {name: value.shape for name, value in parameters.items()}
    recipes = [recipe for program in unet.programs().values() for recipe in legalize(program).weights()]
    matrices = {name: value.flatten(1) for name, value in parameters.items() if value.ndim > 1}
    stored = {name for recipe in recipes for name in recipe.cofactors(matrices)}
    missing = {name: matrix.shape[1] for name, matrix in matrices.items() if name not in stored}
    for recipe in recipes:
        packed = recipe.evaluate(parameters.__getitem__, "cpu")
        for name, column, values in recipe.unpack(packed, shapes, parameters.__getitem__):
            if name in missing:
                values = values.flatten(1)
                torch.testing.assert_close(values, matrices[name][:, column : column + values.shape[1]])
                missing[name] -= values.shape[1]
    assert len(missing) > 100 and not any(missing.values())


def test_onetrainers_and_the_extractors_own_forms(sd15, tmp_path):
    reference, tensors = sd15.load_reference(), {}
    for seed, (name, layer) in enumerate(reference.unet.named_modules()):
        key = f"lora_unet_{name.replace('.', '_')}"
        if name.endswith(("to_v", "conv1")):  # OFT, in blocks of 4, by the exact Cayley transform.
            rows = layer.weight.data.flatten(1)
            upper = noise(torch.empty(rows.shape[1] // 4, 6), seed, 0.04)
            skew = torch.zeros(len(upper), 4, 4).masked_scatter(torch.ones(4, 4).triu(1).bool(), upper)
            skew = skew - skew.mT
            rotation = torch.block_diag(*(torch.eye(4) + skew) @ torch.linalg.inv(torch.eye(4) - skew))
            rows.copy_(rows @ (rotation.T if name.endswith("to_v") else rotation))
            tensors |= {
                f"{key}.oft_R.weight": upper * 2 * math.sqrt(3),
                f"{key}.oft_R.scaled_oft": torch.tensor(True),
            }
        elif name.endswith("conv2"):  # A LoCon with what its rank could not hold as a sparse matrix.
            rows = layer.weight.data.flatten(1)
            sparse = torch.nn.functional.hardshrink(noise(rows, seed), 0.2)
            rows += sparse
            roles = {
                "lora_up.weight": torch.zeros(len(rows), 1, 1, 1),
                "lora_down.weight": layer.weight[:1],
                "bias_indices": sparse.nonzero().T.short(),
                "bias_values": sparse[sparse != 0],
                "bias_size": torch.tensor(rows.shape).short(),
            }
            tensors |= {f"{key}.{role}": tensor for role, tensor in roles.items()}
    assert_gives(
        sd15, saved(tensors | {"global_step": torch.tensor(7)}, tmp_path / "a.safetensors"), reference
    )


def test_an_inpainting_model_takes_a_plain_models_lora(sd15, inpainting, tmp_path):
    up, down = sd15.lora(0)["unet", "conv_in"]
    reference = inpainting.load_reference()
    reference.unet.conv_in.weight.data[:, :4] += (up.flatten(1) @ down.flatten(1)).view(-1, 4, 3, 3)
    path = save_kohya({("unet", "conv_in"): (up, down)}, tmp_path / "a.safetensors")
    assert_gives(inpainting, path, reference, image=photo(), mask_image=mask())


def test_a_bundled_word_belongs_to_its_lora(sd15, tmp_path):
    pipe = load_eager(sd15.bundle)
    for seed, ending in enumerate(["string_to_param.*", "clip_l"]):
        lora, vectors = sd15.lora(seed), noise(torch.empty(2, 32), seed, 1)
        tensors = load_file(save_kohya(lora, tmp_path / "a.safetensors")) | {
            f"bundle_emb.Inkwash.{ending}": vectors
        }
        save_adapter(
            pipe._registry.read(saved(tensors, tmp_path / "b.safetensors")), tmp_path / "c.safetensors"
        )
        pipe.load_lora(str(seed), tmp_path / "c.safetensors")
        reference = sd15.merged((lora, 1))
        reference.load_textual_inversion({"inkwash": vectors})
        image = pipe("in inkwash", loras={str(seed): 1}, output_type="np", **SMALL).images
        assert distance(image, sd15.expected("in inkwash", reference)) < CLOSE / 10
    assert np.array_equal(pipe("in inkwash", output_type="np", **SMALL).images, sd15.generate("in inkwash"))


def test_a_tag_in_the_prompt_names_a_lora(sd15, tmp_path):
    path = save_kohya(sd15.lora(0), tmp_path / "my style.safetensors")
    sd15.pipe.load_lora("tagged", path)
    expected = sd15.generate(loras={"tagged": 0.8})
    assert np.array_equal(sd15.generate("a cat <lora:tagged:0.8>", loras={"tagged": 2}), expected)
    stored = json.loads(sd15.pipe("<lora:tagged>a cat", **SMALL).images[0].info[KEY])["options"]
    assert (stored["prompt"], stored["loras"]) == ("a cat", {"tagged": 1})
    assert (
        json.loads(sd15.pipe(r"\<lora:x:1>", **SMALL).images[0].info[KEY])["options"]["prompt"]
        == r"\<lora:x:1>"
    )
    for prompt, message in {
        "<lora:absent:1>": "no LoRA named absent",
        "<lora:tagged:1:0.5>": "one scale",
    }.items():
        with pytest.raises(RequestError, match=message):
            sd15.generate(prompt)
    sd15.pipe.set_loras({path: 2})
    assert np.array_equal(sd15.generate("a cat <lora:my style:0.8>"), expected)


def test_a_lora_that_overflows_is_blamed_and_not_the_bundle(sd15, tmp_path):
    huge = {key: (1e20 * up, 1e10 * down) for key, (up, down) in sd15.lora(0).items()}
    sd15.pipe.set_loras({save_kohya(huge, tmp_path / "fried.safetensors"): 2})
    with pytest.raises(ModuleError, match="the LoRA fried at 2") as caught:
        sd15.generate()
    assert "bundle" not in str(caught.value) and "verify" not in str(caught.value)


def test_a_lora_of_another_family_says_so(sd15, sdxl, tmp_path):
    with pytest.raises(CheckpointError, match=r"(?s)does not fit this model.*this model's family"):
        sd15.pipe.set_loras({save_kohya(sdxl.lora(0), tmp_path / "a.safetensors"): 1})
