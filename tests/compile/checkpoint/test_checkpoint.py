import json
import os
import pickle
import shutil

import pytest
import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import load_file, save_file
from transformers import CLIPConfig, CLIPImageProcessorPil

from ait_diffusion.compile.checkpoint.resolve import resolve
from ait_diffusion.compile.checkpoint.seeded import write_seeded
from ait_diffusion.compile.checkpoint.tokenizer import byte_tokenizer
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import CheckpointError
from tests.support.eager import build_eager

PARTS = ["text_encoder", "unet", "vae"]
UNET = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return resolve(str(write_seeded("sd-v1-5", tmp_path_factory.mktemp("original"), narrow=True)))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.folder, tmp_path / "my model (v2)")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def weights_file(folder, part):
    return next((folder / part).glob("*.safetensors"))


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_folder_gives_the_reference_modules(folder):
    checkpoint = pickle.loads(pickle.dumps(resolve(f"{folder}/")))
    assert (checkpoint.name, checkpoint.source, checkpoint.revision) == ("my-model-v2", str(folder), None)
    assert checkpoint.pipeline_class == "StableDiffusionPipeline" and not checkpoint.has("safety_checker")
    reference = StableDiffusionPipeline.from_pretrained(folder)
    for part in PARTS:
        module, meta_model = checkpoint.load(part), checkpoint.meta_model(part)
        assert type(module) is type(meta_model) is type(getattr(reference, part))
        assert_same_weights(module, getattr(reference, part))
        assert not (module.training or meta_model.training)
        assert not any(weight.requires_grad for weight in [*module.parameters(), *meta_model.parameters()])
        assert [(k, v.shape, v.is_meta) for k, v in meta_model.named_parameters()] == [
            (k, v.shape, True) for k, v in module.named_parameters()
        ]
        assert checkpoint.weight_bytes(part) == pytest.approx(4 * module.num_parameters(), rel=0.05)


def test_a_number_in_quotes_is_named(folder):
    edit_json(folder / "vae/config.json", latent_channels="4")
    with pytest.raises(CheckpointError, match=r"latent_channels in .*vae/config.json is text"):
        resolve(str(folder)).config("vae")


def test_config_fills_in_the_defaults(folder):
    for part, key in [("vae", "scaling_factor"), ("text_encoder", "hidden_act")]:
        config = json.loads((folder / part / "config.json").read_text())
        del config[key]
        (folder / part / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    checkpoint = resolve(str(folder))
    assert checkpoint.config("vae")["scaling_factor"] == 0.18215
    assert checkpoint.config("text_encoder")["hidden_act"] == "quick_gelu"
    assert checkpoint.config("scheduler")["skip_prk_steps"] is True


@pytest.mark.parametrize(("variant", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
@pytest.mark.parametrize("halved", [PARTS, ["unet"]])
def test_half_precision_variant_files_are_enough(original, folder, halved, variant, dtype):
    for part in halved:
        weights_file(folder, part).unlink()
        original.load(part, dtype).save_pretrained(folder / part, variant=variant)
    pipe = resolve(str(folder)).pipeline()
    for part in PARTS:
        expected = original.load(part, dtype if part in halved else torch.float32).float()
        assert_same_weights(getattr(pipe, part), expected)


@pytest.mark.parametrize("variant", [None, "fp16", "old fp16"])
@pytest.mark.parametrize("part", ["text_encoder", "vae"])
def test_shards_load_and_a_lost_one_is_named(original, folder, part, variant):
    weights_file(folder, part).unlink()
    original.load(part).save_pretrained(folder / part, max_shard_size="100KB", variant=variant and "fp16")
    if variant == "old fp16":
        for path in list((folder / part).glob("*.fp16-*")):
            path.rename(
                path.with_name(path.name.replace(".fp16", "").replace(".safetensors", ".fp16.safetensors"))
            )
    assert_same_weights(resolve(str(folder)).load(part), original.load(part))
    (shard := weights_file(folder, part)).unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        resolve(str(folder))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("part", "name"), [("text_encoder", "pytorch_model"), ("vae", "diffusion_pytorch_model")]
)
def test_a_pickle_gives_its_weights_but_runs_no_code(original, folder, part, name):
    weights_file(folder, part).unlink()
    torch.save(original.load(part).state_dict(), pickled := folder / part / f"{name}.bin")
    assert_same_weights(resolve(str(folder)).load(part), original.load(part))

    torch.save({"weight": MakesAFolder(folder / "ran")}, pickled)
    with pytest.raises(CheckpointError, match="more than weights"):
        resolve(str(folder)).load(part)
    assert not (folder / "ran").exists()

    os.truncate(pickled, 200)
    with pytest.raises(CheckpointError, match="cut short"):
        resolve(str(folder))


def test_names_as_the_published_files_have_them_load(original, folder):
    renames = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    vae = load_file(weights_file(folder, "vae"))
    for new, old in renames.items():
        vae = {key.replace(new, old): value.clone() for key, value in vae.items()}
    save_file(vae, weights_file(folder, "vae"))
    clip = original.load("text_encoder").state_dict() | {"embeddings.position_ids": torch.arange(77)[None]}
    clip = {"text_model." + key.removeprefix("text_model."): value for key, value in clip.items()}
    save_file(clip, weights_file(folder, "text_encoder"))
    for part in ("vae", "text_encoder"):
        assert_same_weights(resolve(str(folder)).load(part), original.load(part))


@pytest.mark.parametrize("reshaped", [False, True])
@pytest.mark.parametrize("part", PARTS)
def test_a_missing_or_misshapen_weight_is_never_made_up(folder, part, reshaped):
    weights = {key: value.clone() for key, value in load_file(weights_file(folder, part)).items()}
    key = min(key for key in weights if key.endswith("bias"))
    del weights[key]
    save_file(weights | ({key: torch.zeros(5)} if reshaped else {}), weights_file(folder, part))
    with pytest.raises(CheckpointError, match=key.removeprefix("text_model.")) as caught:
        resolve(str(folder)).load(part)
    assert "download" not in caught.value.fix


def lfs_pointer(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3438167540\n")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("", shutil.rmtree, "no such folder"),
        ("model_index.json", os.unlink, "no model_index.json"),
        ("model_index.json", lambda path: path.write_text("[]"), "model_index.json is damaged"),
        ("model_index.json", lambda path: edit_json(path, unet=[None, None]), "has no unet"),
        ("vae", shutil.rmtree, "the vae of .* is missing"),
        ("vae/config.json", lambda path: os.truncate(path, 40), "config.json is damaged"),
        ("tokenizer/tokenizer.json", os.unlink, "vocab.json"),
        ("scheduler/scheduler_config.json", os.unlink, "the scheduler of .* is missing"),
        (UNET, os.unlink, "no weights for its unet"),
        (UNET, lambda path: os.truncate(path, 1_000_000), "cut short"),
        (UNET, lambda path: os.truncate(path, 0), "cut short"),
        (UNET, lfs_pointer, "git lfs pull"),
    ],
)
def test_a_damaged_folder_is_refused_at_once_with_a_fix(folder, name, damage, message):
    damage(folder / name)
    with pytest.raises(CheckpointError, match=message) as caught:
        resolve(str(folder))
    assert caught.value.cause and caught.value.fix


def test_a_slip_in_an_edited_file_is_not_blamed_on_the_download(folder):
    (path := folder / "unet/config.json").write_text(path.read_text().replace(",", ",,", 1))
    with pytest.raises(CheckpointError, match=r"(?s)line \d+ column.*correct it"):
        resolve(str(folder))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_editors_save_it(original, folder, encoding):
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    ours, theirs = resolve(str(folder)).pipeline(), original.pipeline()
    assert ours.tokenizer("a żółw!").input_ids == theirs.tokenizer("a żółw!").input_ids
    assert_same_weights(ours.unet, theirs.unet)


def test_a_half_written_list_of_merges_is_refused_wherever_it_ends(folder):
    shutil.rmtree(tokenizer := folder / "tokenizer")
    tokenizer.mkdir()
    whole = byte_tokenizer(["heron", "canal"])
    whole.backend_tokenizer.model.save(str(tokenizer))
    text = (tokenizer / "merges.txt").read_text()
    (tokenizer / "merges.txt").write_text(text, "utf-8-sig", newline="\r\n")
    assert resolve(str(folder)).tokenizer("tokenizer")("a heron").input_ids == whole("a heron").input_ids
    for end in range(len(text) - 1):
        (tokenizer / "merges.txt").write_text(text[:end])
        with pytest.raises(CheckpointError, match=r"merges\.txt is cut short"):
            resolve(str(folder)).check_uncompiled_parts()


def test_a_community_pipelines_name_and_clips_real_end_token_build(original, folder, tmp_path):
    edit_json(folder / "model_index.json", _class_name=["lpw", "StableDiffusionLongPromptWeightingPipeline"])
    edit_json(folder / "text_encoder/config.json", eos_token_id=original.tokenizer("tokenizer").eos_token_id)
    bundle = build_eager(folder, tmp_path / "bundle", width=(32, 32), height=(32, 32), vae_encoder=False)
    assert [result.passed for result in Bundle.open(bundle).manifest.end_to_end] == [True] * 3


def test_only_stock_classes_are_imported(folder):
    edit_json(folder / "model_index.json", unet=["my_unet", "MyUNet"])
    with pytest.raises(CheckpointError, match=r"needs my_unet\.MyUNet"):
        resolve(str(folder)).load("unet")


def test_relative_paths_and_names(folder, monkeypatch):
    monkeypatch.chdir(folder / "unet")
    assert resolve("..").folder == folder
    monkeypatch.chdir(folder)
    assert resolve(".").name == "my-model-v2"
    for wrong in ("sd-1.5", "", "./not/there"):
        with pytest.raises(CheckpointError, match="sd-v1-5, "):
            resolve(wrong)
    with pytest.raises(CheckpointError, match="no revision"):
        resolve(".", revision="main")


def test_the_safety_checker_is_kept_unless_it_is_declined(original, folder):
    small = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    checker = StableDiffusionSafetyChecker(CLIPConfig(text_config=small, vision_config=small))
    original.pipeline(safety_checker=checker, feature_extractor=CLIPImageProcessorPil()).save_pretrained(
        folder
    )
    checkpoint = resolve(str(folder))
    assert_same_weights(checkpoint.pipeline().safety_checker, checker)
    assert checkpoint.meta_model("safety_checker").num_parameters() == checker.num_parameters()
    assert checkpoint.pipeline(safety_checker=None).safety_checker is None

    shutil.rmtree(folder / "safety_checker")
    with pytest.raises(CheckpointError, match=r"safety_checker of .* is missing"):
        resolve(str(folder))
    pipe = resolve(str(folder), safety_checker=False).pipeline()
    assert pipe.safety_checker is None and isinstance(pipe.vae, AutoencoderKL)
