"""The published SD 2.1 and SDXL export whole, and each rewrite matches as often as their blocks say."""

import pytest

from ait_diffusion.compile.checkpoint.configs import MODEL_CONFIGS, meta_models
from ait_diffusion.compile.checkpoint.seeded import write_seeded
from tests.compile.graph.test_rewrites import FULL, components, expected_matches, matches

BLOCKS = {
    "sd-v2-1": FULL | dict(layers=23),
    "sdxl": FULL | dict(layers=11, resnets=17, transformers=70, shortcuts=11, skips=9),
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", BLOCKS)
def test_match_counts_at_full_size(architecture, tmp_path):
    write_seeded(architecture, tmp_path, narrow=True)  # Export reads no weights, so the narrow ones stand in.
    for part, network in meta_models(MODEL_CONFIGS[architecture]).items():
        (network.config.save_pretrained if "text" in part else network.save_config)(tmp_path / part)
    found = {name: matches(component.programs()) for name, component in components(tmp_path).items()}
    expected = {name: expected_matches(name, **BLOCKS[architecture]) for name in ("clip", "unet", "vae")}
    expected["vae_encoder"] = dict(fuse_activation=21, fuse_shortcut=2, fuse_residual=9, pack_projections=1)
    gelu_clip = expected_matches("clip", **FULL | dict(layers=32 if architecture == "sdxl" else 23))
    del gelu_clip["gated_activation"]
    expected["clip_2" if architecture == "sdxl" else "clip"] = gelu_clip
    if architecture == "sdxl":
        gelu_clip["fold_layer_norm"] += 1  # The final norm, into the projection.
        # Its 70 transformer blocks are in 11 groups. Only a convolution and a norm precede the prompt.
        expected["unet"] |= dict(merge_linears=11, fold_upsampling=2, share_prefix=2)
        expected["unet"] |= dict(fuse_activation=2 * 17 + 70 + 3, fuse_residual=3 * 70 + 11 + 17 - 11 + 1)
    assert found == expected
