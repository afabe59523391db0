import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ait_diffusion.compile.checkpoint.configs import MODEL_CONFIGS, meta_models
from ait_diffusion.compile.checkpoint.resolve import resolve
from ait_diffusion.compile.checkpoint.seeded import write_seeded
from ait_diffusion.runtime.errors import CheckpointError

# The parameter counts of the published models.
CLIP_L, VAE = 123_060_480, 83_653_863
PUBLISHED = {
    "sd-v1-5": dict(text_encoder=CLIP_L, unet=859_520_964, vae=VAE),
    "sd-v1-5-inpainting": dict(text_encoder=CLIP_L, unet=859_535_364, vae=VAE),
    "lcm": dict(text_encoder=CLIP_L, unet=859_520_964 + 256 * 320, vae=VAE),  # And the guidance projection.
    "sd-v2-1": dict(text_encoder=340_387_840, unet=865_910_724, vae=VAE),
    "sdxl": dict(text_encoder=CLIP_L, text_encoder_2=694_659_840, unet=2_567_463_684, vae=VAE),
}


def kinds_of_layer(network):
    return {type(layer) for layer in network.modules()}


@pytest.mark.parametrize("architecture", MODEL_CONFIGS)
def test_full_size_is_the_published_size_and_narrow_is_a_working_likeness(architecture, tmp_path):
    full = meta_models(MODEL_CONFIGS[architecture])
    assert {part: network.num_parameters() for part, network in full.items()} == PUBLISHED[architecture]

    checkpoint = resolve(str(write_seeded(architecture, tmp_path, narrow=True)))
    assert sum(map(checkpoint.weight_bytes, full)) < 10e6
    pipe = checkpoint.pipeline()
    assert all(kinds_of_layer(getattr(pipe, part)) == kinds_of_layer(full[part]) for part in full)
    assert len(pipe.unet.down_blocks) == len(full["unet"].down_blocks)

    masked = dict(image=torch.rand(1, 3, 128, 128), mask_image=torch.ones(1, 1, 128, 128))
    options = dict(
        num_inference_steps=2, output_type="np", **(masked if "inpainting" in architecture else {})
    )
    generators = [torch.Generator().manual_seed(0) for _ in range(2)]
    cat, dog = pipe(["a cat", "two dogs"], generator=generators, **options).images
    assert cat.shape == (128, 128, 3) and cat.std() > 0.05
    assert (
        np.abs(cat - dog).mean() > (0.2 if architecture == "lcm" else 1) / 255
    )  # No guidance widens its gap.


def test_weights_follow_the_seed_alone_and_none_is_left_at_zero_or_one(tmp_path):
    def weights(name, **options):
        folder = write_seeded("sd-v1-5", tmp_path / name, narrow=True, **options)
        return {
            key: value for file in folder.rglob("*.safetensors") for key, value in load_file(file).items()
        }

    first, half, other = weights("first"), weights("half", dtype=torch.float16), weights("other", seed=1)
    for key, value in first.items():
        assert half[key].dtype == torch.float16 and torch.equal(value.half(), half[key]), key
        assert value.std() > 0 and not torch.equal(value, other[key]), key


def test_an_unknown_layout_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="sd-v1-5, "):
        write_seeded("sd-v9", tmp_path)
