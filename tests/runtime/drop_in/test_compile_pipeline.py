"""`compile_pipeline` takes what a program has done to its pipeline, finds its bundle again, or refuses."""

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from safetensors.torch import load_file, save_file

from ait_diffusion import compile_pipeline
from ait_diffusion.compile.checkpoint.resolve import resolve
from ait_diffusion.compile.checkpoint.seeded import write_seeded_ip_adapter
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.verify.reference import checkpoint_of
from ait_diffusion.runtime.errors import CheckpointError, RequestError, UnsupportedError
from tests.runtime.drop_in.test_attributes import write_lora
from tests.support.eager import compile_eager
from tests.support.twins import Twins, assert_same, differ, seeded
from tests.support.workflows import photo

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Already found a `peft_config`")
SMALL = dict(width=64, height=48, vae_encoder=False, batch_size=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Twins("sd-v1-5", tmp_path_factory.mktemp("model"), ip_adapter="base")


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path / "home"))


def test_a_pipeline_with_everything_done_to_it(model, tmp_path, capsys):
    theirs = model.load()
    loras = [write_lora(theirs, tmp_path / f"{number}.safetensors", number) for number in range(3)]
    theirs.load_lora_weights(loras[0])
    theirs.fuse_lora()
    theirs.unload_lora_weights()
    theirs.load_lora_weights(loras[1], adapter_name="ink")
    theirs.load_lora_weights(loras[2], adapter_name="oil")
    theirs.set_adapters(["ink", "oil"], [0.6, {"unet": {"up": 1.5, "down": 0.2}, "text_encoder": 0.5}])
    theirs.load_textual_inversion({"<w>": torch.randn(2, 32, generator=seeded(0))})
    theirs.load_ip_adapter(str(model.folder), subfolder="", weight_name=model.ip_adapter.name)
    theirs.set_ip_adapter_scale({"up": 0.7})
    theirs.vae.decoder.conv_out.bias.data += 0.3
    theirs.vae.fuse_qkv_projections()
    theirs.scheduler = diffusers.DEISMultistepScheduler.from_config(theirs.scheduler.config)
    call = dict(prompt="a <w>", ip_adapter_image=photo())
    before = theirs(
        **call, width=64, height=48, num_inference_steps=4, output_type="np", generator=seeded(7)
    ).images

    ours = compile_eager(theirs, **SMALL)
    assert not differ(assert_same((theirs, ours), **call), before)
    for pipe in (theirs, ours):
        pipe.set_adapters("ink", 1.3)
    assert differ(assert_same((theirs, ours), **call), before)

    theirs.scheduler = diffusers.DDIMScheduler.from_config(theirs.scheduler.config)
    capsys.readouterr()
    again = compile_eager(theirs, **SMALL)
    assert again.bundle.path == ours.bundle.path and "is up to date" in capsys.readouterr().err
    assert_same((theirs, again), **call)
    assert checkpoint_of(again.bundle.manifest).ip_adapter  # What `verify` and `bench` go by.


def test_other_weights_are_another_bundle_and_one_with_a_place_holds_the_loras(model, tmp_path):
    theirs = model.load()
    first = compile_eager(theirs, **SMALL)
    theirs.load_lora_weights(write_lora(theirs, tmp_path / "ink.safetensors", 0), adapter_name="ink")
    theirs.unet.conv_out.bias.data += 0.1
    second = compile_eager(theirs, out=tmp_path / "out", **SMALL)
    assert first.bundle.manifest.source != second.bundle.manifest.source
    assert second.bundle.path == tmp_path / "out" and list(second.bundle.manifest.loras) == ["ink"]
    assert_same((theirs, second))


def circular(pipe):
    pipe.unet.conv_in.padding_mode = "circular"


class Custom(AttnProcessor):
    pass


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pipe: pipe.enable_freeu(0.9, 0.2, 1.2, 1.4), "FreeU"),
        (lambda pipe: pipe.vae.enable_tiling(), "tiles"),
        (lambda pipe: pipe.unet.set_attn_processor(Custom()), "attention processor Custom"),
        (
            lambda pipe: pipe.unet.mid_block.register_forward_hook(lambda *_: None),
            "unet.mid_block has a hook",
        ),
        (
            lambda pipe: setattr(pipe, "__class__", diffusers.StableDiffusionPanoramaPipeline),
            "loop of its own",
        ),
        (lambda pipe: setattr(pipe, "safety_checker", lambda images, **_: (images, None)), "is a function"),
        (circular, "circular padding"),
    ],
)
def test_what_a_build_would_lose_is_refused(model, change, cause):
    change(pipe := model.load())
    with pytest.raises(UnsupportedError, match=cause):
        compile_pipeline(pipe)


def test_a_name_or_a_path_takes_the_commands_options(model, tmp_path):
    pipe = compile_eager(
        model.checkpoint, ip_adapter=model.ip_adapter, dtype=torch.float32, **SMALL | {"width": (48, 64)}
    )
    assert pipe.bundle.path.name == "sd-v1-5-ip-adapter" and str(pipe.bundle.manifest.width) == "48:64"
    assert "--ip-adapter" in pipe.bundle.build_command()
    for options, message in [
        ({"widht": 64}, "takes no widht"),
        ({"width": (64, 8)}, "rising range"),
        ({"batch_size": 0}, "range"),
    ]:
        with pytest.raises(RequestError, match=message):
            compile_pipeline("demo", **options)


def test_adapters_that_do_not_fit_are_named(model, tmp_path):
    def check(file, **options):
        family_of(resolve(str(model.checkpoint), ip_adapter=str(file), **options)).check()

    tensors, encoder = load_file(model.ip_adapter), str(model.folder / "image_encoder")
    nested = {
        name: {k.partition(".")[2]: x for k, x in tensors.items() if k.startswith(name)}
        for name in ("image_proj", "ip_adapter")
    }
    torch.save(nested, tmp_path / "adapter.bin")
    check(tmp_path / "adapter.bin", image_encoder=encoder)
    with pytest.raises(CheckpointError, match=r"(?s)no image encoder.*--image-encoder"):
        check(tmp_path / "adapter.bin")
    with pytest.raises(CheckpointError, match="does not fit this model"):
        check(write_seeded_ip_adapter("sdxl", tmp_path / "xl.safetensors", narrow=True))
    for changed, message in [
        ({"image_proj.proj.weight": torch.zeros(128, 9)}, "have width 24, and the adapter takes 9"),
        ({"ip_adapter.0.to_q_lora.down.weight": torch.zeros(1)}, "FaceID"),
    ]:
        save_file(tensors | changed, tmp_path / "changed.safetensors")
        with pytest.raises(CheckpointError, match=message):
            check(tmp_path / "changed.safetensors")
