"""Each rewrite matches as often as it should, and none changes what a network computes."""

import shutil
from collections import Counter

import pytest
import torch

from ait_diffusion.compile.checkpoint.configs import MODEL_CONFIGS, meta_models
from ait_diffusion.compile.checkpoint.resolve import resolve
from ait_diffusion.compile.families import family_of
from ait_diffusion.compile.graph.export import export
from ait_diffusion.compile.graph.lift import lift
from ait_diffusion.compile.graph.program import call_reference
from ait_diffusion.compile.orchestration.component_build import make_weights
from ait_diffusion.compile.settings import Settings, make_target
from ait_diffusion.runtime.errors import BuildError

FULL = dict(layers=12, resnets=22, transformers=16, shortcuts=14, skips=12, vae_resnets=14, vae_shortcuts=2)
NARROW = dict(layers=2, resnets=14, transformers=10, shortcuts=9, skips=8, vae_resnets=10, vae_shortcuts=1)


def expected_matches(name, *, layers, resnets, transformers, shortcuts, skips, vae_resnets, vae_shortcuts):
    """The counts that follow from how many blocks of each kind an architecture has."""
    return {
        "clip": dict(
            gated_activation=layers,
            fuse_activation=layers,
            fuse_residual=2 * layers,
            pack_projections=layers,
            fold_layer_norm=2 * layers,
        ),
        "unet": dict(
            gated_activation=transformers,
            fuse_activation=2 * resnets + transformers + 3,  # The last norm, and two in the time embedding.
            fuse_time_bias=resnets,
            fuse_shortcut=shortcuts,
            fuse_residual=4 * transformers + resnets - shortcuts,
            pack_projections=transformers + 2,  # All keys and values of the prompt, and all time projections.
            fold_layer_norm=3 * transformers,
            merge_linears=transformers,
            read_concat_in_place=2 * skips,
            fold_upsampling=3,
            hoist_time=resnets,
            hoist_context=2 * transformers,
            share_prefix=13,
        ),
        "vae": dict(
            fuse_activation=2 * vae_resnets + 1,
            fuse_shortcut=vae_shortcuts,
            fuse_residual=vae_resnets - vae_shortcuts + 1,
            pack_projections=1,
            fold_upsampling=3,
        ),
    }[name]


def components(folder, **settings):
    checkpoint = resolve(str(folder))
    target = make_target(Settings(str(folder), device="cpu", **settings), checkpoint)
    return family_of(checkpoint).components(target)


def matches(programs):
    return dict(sum((program.matches for program in programs.values()), Counter()))


@pytest.fixture(scope="module")
def full_size(narrow_checkpoint, tmp_path_factory):
    """SD 1.5's configuration. Export reads no weights, so the narrow ones stand in."""
    folder = shutil.copytree(narrow_checkpoint, tmp_path_factory.mktemp("full") / "sd")
    networks = meta_models(MODEL_CONFIGS["sd-v1-5"])
    networks.pop("text_encoder").config.save_pretrained(folder / "text_encoder")
    for part, network in networks.items():
        network.save_config(folder / part)
    return folder


@pytest.mark.parametrize("name", ["clip", "unet", "vae"])
def test_match_counts_at_full_size(full_size, name):
    found = matches(components(full_size)[name].programs())
    assert found == expected_matches(name, **FULL)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("clip", {}), ("vae", {}), ("unet", {}), ("unet", dict(width=(128, 128), height=(64, 64)))],
    ids=["clip", "vae", "unet", "unet of one even size"],
)
def test_rewritten_programs_equal_the_reference_module_in_fp64(narrow_checkpoint, name, sizes):
    def double(tensor):
        return tensor.double() if tensor.is_floating_point() else tensor

    component = components(narrow_checkpoint, **sizes)[name]
    programs, model = component.programs(), component.checkpoint.load(component.part, torch.float64)
    for dims in component.cases()[-2:]:
        values = {key: double(tensor) for key, tensor in component.example(dims).items()}
        expected = component.reference(model, values)
        for program in programs.values():
            weights = make_weights(program, dict(model.named_parameters()), "cpu", torch.float64)
            values |= program.run(values, weights, lambda *args: double(call_reference(*args)))
        for key, tensor in expected.items():
            # What is left is the rounding of the weights, which are folded in fp32.
            assert (values[key] - tensor).norm() < 1e-6 * tensor.norm()
    assert matches(programs) == expected_matches(name, **NARROW)


def test_every_unsupported_op_is_listed_with_its_place():
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Mish(), torch.nn.Linear(4, 4), torch.nn.Softplus())
        exported = export(model, lambda model, x: {"y": model(x)}, {"x": torch.empty(2, 4)})
    with pytest.raises(BuildError, match=r"(?s)UNet uses .*mish.*first in 0.*softplus.*first in 2"):
        lift(exported, ["x"], torch.float32, "UNet")
