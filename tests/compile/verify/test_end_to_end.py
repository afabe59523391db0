"""The image that ends a build, and the ways on when our kernels fail. Modules run eagerly here."""

import json
import shutil
from dataclasses import replace

import pytest

from ait_diffusion import Pipeline
from ait_diffusion.compile import build, cache
from ait_diffusion.compile.backends.base import Compiled
from ait_diffusion.compile.checkpoint.configs import MODEL_CONFIGS
from ait_diffusion.compile.checkpoint.resolve import DEMO
from ait_diffusion.compile.checkpoint.seeded import write_seeded, write_seeded_controlnet
from ait_diffusion.compile.orchestration.diagnostics import explain
from ait_diffusion.compile.target import DTYPES, Target
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.device.device import Device
from ait_diffusion.runtime.errors import BuildError, BundleError
from ait_diffusion.runtime.verify.end_to_end import EndToEndCase
from tests.support import eager
from tests.support.editing import edit_json, snapshot

SMALL = dict(width=(32, 64), height=(32, 64), vae_encoder=False)


def build_demo(out):
    return Bundle.open(eager.build_eager("demo", out, **SMALL)).manifest


def stale_output(device, call, outputs):
    """A replay that does nothing."""
    return vars(call).setdefault("first", outputs)


def stale_prompt(device, call, outputs):
    """A graph that goes on reading the prompt that it was captured with."""
    context = vars(call).setdefault("first", call.inputs["context"].clone())
    return call.module(**call.inputs | {"context": context})


def later_capture_overwrites(device, call, outputs):
    """A graph whose memory is taken by the capture of another shape."""
    shapes = vars(device).setdefault("shapes", [])
    is_revisited = any(call is other for other in shapes) and shapes[-1] is not call
    shapes.append(call)
    return {name: 0.9 * value for name, value in outputs.items()} if is_revisited else outputs


def plant(monkeypatch, fault, when=lambda device, call: True):
    """Each fault leaves a shape's first run right, so the modules pass their own verification."""
    replay = Device.replay

    def faulty(device, call):
        outputs = replay(device, call)
        return fault(device, call, outputs) if call.module.name == "unet" and when(device, call) else outputs

    monkeypatch.setattr(Device, "replay", faulty)


@pytest.mark.parametrize("fault", [stale_output, stale_prompt, later_capture_overwrites])
def test_a_fault_in_replay_fails_the_build(fault, monkeypatch, tmp_path, capsys):
    plant(monkeypatch, fault)
    with pytest.raises(BuildError, match="the picture does not match the stock pipeline's"):
        build_demo(tmp_path / "bundle")
    assert "UNet: done" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.fixture
def with_our_kernels(monkeypatch):
    """Builds take the CPU for an H100. What is put in the returned dictionary changes a UNet of ours."""
    write, unet = eager.write_program, {}

    def compile_module(task, library):
        write(task, library)
        if not task.target.uses_triton:
            library.write_bytes(library.read_bytes() + b"another file")
            return Compiled({"library": 1})
        if task.name == "unet" and "error" in unet:
            (task.scratch.parent / "left behind").touch()
            raise unet["error"]
        return Compiled({"triton": 1}, unet.get("fallbacks", []) if task.name == "unet" else [])

    monkeypatch.setattr(Target, "capability", 90)
    monkeypatch.setattr(eager, "write_program", compile_module)
    return unet


def users_of_our_kernels(manifest):
    return {name for name, spec in manifest.modules.items() if spec.uses_triton}


def assert_is_whole(bundle):
    manifest = Bundle.open(bundle).manifest
    assert {spec.library for spec in manifest.modules.values()} == {p.name for p in bundle.glob("*.so")}
    assert "left behind" not in snapshot(bundle) and all(result.passed for result in manifest.end_to_end)
    eager.load_eager(bundle).close()


def test_an_image_that_is_right_only_without_pdl_gives_a_bundle_that_runs_without(
    with_our_kernels, monkeypatch, tmp_path, capsys
):
    assert build_demo(tmp_path / "sound").pdl
    plant(monkeypatch, stale_output, when=lambda device, _: device._pdl)
    manifest = build_demo(tmp_path / "bundle")
    assert not manifest.pdl and manifest.tuned and users_of_our_kernels(manifest) == set(manifest.modules)
    assert "without PDL, because the picture does not match" in capsys.readouterr().err
    assert not eager.load_eager(tmp_path / "bundle").executor._pdl


def test_an_image_that_our_kernels_get_wrong_is_built_again_without_them(
    with_our_kernels, monkeypatch, tmp_path
):
    plant(monkeypatch, stale_output, when=lambda _, call: call.module.spec.uses_triton)
    manifest = build_demo(tmp_path / "bundle")
    assert not (manifest.tuned or manifest.pdl or users_of_our_kernels(manifest))
    assert "the picture does not match" in manifest.modules["unet"].fallbacks[0]
    assert_is_whole(tmp_path / "bundle")


@pytest.mark.parametrize("failure", ["compiling", "verifying"])
def test_a_network_that_fails_with_our_kernels_is_built_with_the_libraries(
    with_our_kernels, monkeypatch, tmp_path, capsys, failure
):
    if failure == "compiling":
        with_our_kernels["error"], cause = explain("UNet", "ptxas fatal   : no good", None), "no good"
    else:
        cause = "UNet does not match the stock module"
        halve = lambda _, __, outputs: {name: value / 2 for name, value in outputs.items()}  # noqa: E731
        plant(monkeypatch, halve, when=lambda _, call: call.module.spec.uses_triton)
    manifest = build_demo(tmp_path / "bundle")
    assert users_of_our_kernels(manifest) == {"clip", "vae"} and not manifest.tuned
    assert cause in manifest.modules["unet"].fallbacks[0] and not manifest.modules["vae"].fallbacks
    assert "building UNet again with the libraries' kernels" in (printed := capsys.readouterr().err)
    assert cause in printed
    assert_is_whole(tmp_path / "bundle")


def test_a_full_disk_is_not_blamed_on_our_kernels(with_our_kernels, tmp_path, capsys):
    with_our_kernels["error"] = explain("UNet", "OSError: No space left on device", None)
    with pytest.raises(BuildError, match="the disk is full"):
        build_demo(tmp_path / "bundle")
    assert "again" not in capsys.readouterr().err


def test_a_module_that_was_not_wholly_tuned_is_neither_cached_nor_called_tuned(
    with_our_kernels, monkeypatch, tmp_path, capsys
):
    with_our_kernels["fallbacks"], cached, use_eager = ["tuning ran out of GPU memory"], [], eager.use_eager

    def noting_stores(patch):
        use_eager(patch)
        patch.setattr(cache, "store", lambda key, library, entry: cached.append(library.name.split("-")[0]))

    monkeypatch.setattr(eager, "use_eager", noting_stores)
    assert not build_demo(tmp_path / "bundle").tuned and sorted(cached) == ["clip", "conditioning", "vae"]
    assert "unet is not wholly tuned: tuning ran out of GPU memory" in capsys.readouterr().err


def test_a_bundle_built_without_its_device_proves_an_image_at_its_first_load(monkeypatch, tmp_path):
    monkeypatch.setenv("AIT_DIFFUSION_HOME", str(tmp_path / "home"))
    make_target = build.make_target
    monkeypatch.setattr(build, "make_target", lambda *args: replace(make_target(*args), device_present=False))
    manifest = build_demo(bundle := tmp_path / "bundle")
    assert (
        not manifest.end_to_end
        and {each.file for each in manifest.end_to_end_references} < manifest.files.keys()
    )
    eager.use_eager(monkeypatch)
    with monkeypatch.context() as patch:
        plant(patch, stale_prompt)
        with pytest.raises(BundleError, match=r"the picture in .* does not match its reference"):
            Pipeline.load(bundle)
    drawn, run = [], EndToEndCase.run
    monkeypatch.setattr(EndToEndCase, "run", lambda *args: drawn.append(1) or run(*args))
    for _ in range(2):
        Pipeline.load(bundle).close()
        assert len(drawn) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "channels", "controlnet", "scheduler"),
    [
        ("sd-v1-5", 4, False, {}),
        ("sd-v2-1", 4, False, {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}),
        ("lcm", 4, True, {}),
        ("sdxl", 4, False, {"timestep_spacing": "trailing", "steps_offset": 0, "use_karras_sigmas": True}),
        ("sdxl", 9, False, {}),
        ("sdxl", 9, True, {}),
    ],
)
def test_right_modules_in_half_precision_pass_with_room_to_spare(
    architecture, channels, controlnet, scheduler, monkeypatch, tmp_path
):
    """A GPU build must not be failed by rounding, nor by a pipeline that is called in the wrong way."""
    unet = MODEL_CONFIGS[architecture]["unet"] | {"in_channels": channels}
    monkeypatch.setitem(MODEL_CONFIGS, architecture, MODEL_CONFIGS[architecture] | {"unet": unet})
    model = write_seeded(architecture, tmp_path / "model", narrow=True)
    edit_json(model / "scheduler/scheduler_config.json", lambda fields: fields.update(scheduler))
    added = (
        str(write_seeded_controlnet(architecture, tmp_path / "control", narrow=True)) if controlnet else None
    )
    monkeypatch.setitem(DTYPES, "cpu", DTYPES["cuda"])
    bundle = eager.build_eager(
        model, tmp_path / "bundle", **SMALL | {"vae_encoder": channels > 4}, controlnet=added
    )
    results = json.loads((bundle / "manifest.json").read_text())["picture"]
    assert all(result["error"] < 0.5 * result["bound"] for result in results), results


def test_a_part_that_no_image_needs_is_not_loaded(tmp_path):
    model = shutil.copytree(DEMO, tmp_path / "model")
    (model / "image_encoder").mkdir()
    (model / "image_encoder/config.json").write_text("{}")
    encoder = ["transformers", "CLIPVisionModelWithProjection"]
    edit_json(model / "model_index.json", lambda fields: fields.update(image_encoder=encoder))
    assert Bundle.open(eager.build_eager(model, tmp_path / "bundle", **SMALL)).manifest.end_to_end


def test_an_inpainting_model_needs_its_encoder(tmp_path):
    model = write_seeded("sd-v1-5-inpainting", tmp_path / "model", narrow=True)
    with pytest.raises(BuildError, match="--no-vae-encoder"):
        eager.build_eager(model, tmp_path / "bundle", **SMALL)
