"""What users stored with a release, or wrote against it, still works. Its code comes from git."""

import json
import subprocess

import pytest
import torch
from PIL import Image

from ait_diffusion import Pipeline
from ait_diffusion.compile.checkpoint.configs import meta_controlnet
from ait_diffusion.compile.checkpoint.resolve import DEMO
from ait_diffusion.runtime.bundle.bundle import Bundle
from tests.support.commands import ROOT, cli, python
from tests.support.reference import distance
from tests.support.servers import pixels, post, serving
from tests.support.workflows import CLOSE, mask, photo

pytestmark = pytest.mark.slow
FIRST_RELEASE = "eafb65b"
REQUEST = {"prompt": "a red circle on inkwash", "seed": 1, "num_inference_steps": 8, "loras": {"ink": 0.8}}
STORE = """
    import json, os, sys, torch
    os.chdir(sys.argv[1])
    from safetensors.torch import save_file
    import ait_diffusion
    from ait_diffusion.cli import main

    assert ait_diffusion.__file__.startswith(sys.argv[1])
    torch.manual_seed(0)
    layer = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_v"
    up, down = torch.randn(64, 2), torch.randn(2, 64) / 8
    save_file({f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}, "ink.safetensors")
    save_file({"emb_params": torch.randn(2, 64)}, "inkwash.safetensors")
    for command in [
        "compile --model demo --out bundle --device cpu --width 64:128 --height 64:128 --batch-size 2"
        " --controlnet control --lora ink=ink.safetensors --textual-inversion inkwash.safetensors",
        "package --bundle bundle --output store/old.mar",
        "generate (inkwash:2) --bundle bundle --seed 5 --scheduler euler-a --lora ink:0.5 -o stored.png",
    ]:
        main(command.split(), standalone_mode=False)
    request = json.loads(sys.argv[2])
    ait_diffusion.run_pipeline(**request, bundle="bundle").save("txt2img.png")
    ait_diffusion.run_pipeline(**request, bundle="bundle", control_image="photo.png").save("control.png")
    request |= {"image": "photo.png", "mask_image": "mask.png"}
    ait_diffusion.run_pipeline(**request, bundle="bundle").save("inpaint.png")
"""
INTERFACE = """
    import inspect, json, os, sys
    os.chdir(sys.argv[1])
    import ait_diffusion
    from ait_diffusion import Pipeline, run_pipeline
    from ait_diffusion.cli import COMMANDS, main
    from ait_diffusion.handlers.ray_serve.deployment import Arguments, build
    from ait_diffusion.runtime import errors
    from ait_diffusion.runtime.options import Options
    from ait_diffusion.runtime.parameters import save_png

    assert ait_diffusion.__file__.startswith(sys.argv[1])
    methods = "load __call__ start step finish set_loras load_lora load_textual_inversion warm_up close"
    for function in [run_pipeline, save_png, build, *(getattr(Pipeline, name) for name in methods.split())]:
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            place = place if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else "named"
            print(function.__name__, place, parameter.name, parameter.kind, parameter.default)
    for kind in filter(inspect.isclass, vars(errors).values()):
        print(*(f"{kind.__name__} is {base.__name__}" for base in kind.__mro__), sep="\\n")
    for name, field in [*Options.model_fields.items(), *Arguments.model_fields.items()]:
        print(name, field.default)
    for name in COMMANDS:
        for option in main.get_command(None, name).params:
            for choice in getattr(option.type, "choices", [option.type.name.replace("numbers", "float")]):
                print(name, option.opts, option.secondary_opts, option.default, option.required, choice)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def stored(release):
    """A bundle, an archive and PNG files, as the release wrote them."""
    photo(size=(96, 64)).save(release / "photo.png")
    mask(size=(96, 64)).save(release / "mask.png")
    controlnet = meta_controlnet(json.loads((DEMO / "unet/config.json").read_text())).to_empty(device="cpu")
    generator = torch.Generator().manual_seed(0)
    for parameter in controlnet.parameters():
        parameter.data.normal_(0, 0.1, generator=generator)
    controlnet.save_pretrained(release / "control")
    python(STORE, release, json.dumps(REQUEST), env={"PYTHONPATH": str(release)})
    return release


def test_the_documented_imports_commands_and_options_are_all_there(release):
    old, new = (
        python(INTERFACE, root, env={"PYTHONPATH": str(root)}).splitlines() for root in (release, ROOT)
    )
    assert len(old) > 150 and not set(old) - set(new)


def test_a_bundle_gives_the_same_images_and_verifies(stored):
    assert Bundle.open(stored / "bundle").manifest.format_version == 1
    with Pipeline.load(stored / "bundle") as pipe:
        txt2img = pipe(**REQUEST).images[0]
        inpaint = pipe(**REQUEST, image=stored / "photo.png", mask_image=stored / "mask.png").images[0]
        assert distance(txt2img, pipe(**REQUEST | {"loras": {}}).images[0]) > 1
        control = pipe(**REQUEST, control_image=stored / "photo.png").images[0]
        early = pipe(**REQUEST, control_image=stored / "photo.png", control_guidance_end=0.3).images[0]
        assert distance(early, pipe(**REQUEST, width=96, height=64).images[0]) > CLOSE
    assert distance(control, Image.open(stored / "control.png")) < CLOSE < distance(control, early)
    assert distance(txt2img, Image.open(stored / "txt2img.png")) < CLOSE
    assert distance(inpaint, Image.open(stored / "inpaint.png")) < CLOSE
    assert len(json.loads(cli("verify", "--bundle", stored / "bundle", "--json").stdout)["picture"]) == 3


def test_a_png_gives_the_same_image_and_parameters(stored, tmp_path):
    done = cli("generate", "--like", stored / "stored.png", "--bundle", stored / "bundle", cwd=tmp_path)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    old, new = Image.open(stored / "stored.png"), Image.open(tmp_path / "image.png")
    before, after = (json.loads(image.info["ait-diffusion"]) for image in (old, new))
    before["options"]["prompt"] = r"\(inkwash:2\)"  # It was text, and stays text.
    assert distance(old, new) < CLOSE and after == before | {"has_weights": True}


@pytest.mark.parametrize("model", [("--mar", "store/old.mar"), ("--bundle", "bundle")], ids=["mar", "bundle"])
def test_a_server_gives_the_same_image(stored, model, tmp_path):
    with serving(tmp_path, model[0], stored / model[1]) as server:
        reply = post(server, REQUEST)
    assert reply.status_code == 200, reply.text
    assert distance(pixels(reply.content).astype("uint8"), Image.open(stored / "txt2img.png")) < CLOSE
