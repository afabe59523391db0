"""What diffusers' pipelines have and ours does not, each with our way to do it."""

import re

from ait_diffusion.runtime.errors import UnsupportedError

_BEFORE = "do that to the diffusers pipeline, before compile_pipeline"
_REFINER = "leave it out: only the SDXL refiner reads it, and that cannot be built"
# An argument's harmless value, and why any other is refused.
ARGUMENTS = {
    "aesthetic_score": (6.0, _REFINER),
    "negative_aesthetic_score": (2.5, _REFINER),
    "original_inference_steps": (None, "set it in the configuration of pipe.scheduler"),
}
# These save memory or time in diffusers, or undo what cannot be done here. None changes a picture.
HARMLESS = re.compile(
    r"(en|dis)able_(attention_slicing|vae_slicing|xformers_memory_efficient_attention)"
    r"|enable_(model|sequential)_cpu_offload|enable_group_offload|set_attention_slice|(un)?fuse_qkv_projections"
    r"|set_use_memory_efficient_attention_xformers|maybe_free_model_hooks|remove_all_hooks|reset_device_map"
    r"|upcast_vae|enable_lora_hotswap|disable_(freeu|vae_tiling)"
)
_ATTRIBUTES = {
    r"unet|vae|controlnet|image_encoder|feature_extractor|components": (
        f"the networks are compiled: {_BEFORE}, or use that pipeline's, which still work. "
        'output_type="latent" and image=latents stand in for the VAE, and pipe.bundle.manifest has the sizes'
    ),
    r"text_encoder(_2)?|tokenizer(_2)?|maybe_convert_prompt": (
        "use pipe.encode_prompt, (words:1.2) or pipe.load_textual_inversion(path); "
        "a library such as compel can use the diffusers pipeline's, which still work"
    ),
    r"load_ip_adapter": f"{_BEFORE}, or build with --ip-adapter FILE",
    r"unload_ip_adapter": "leave ip_adapter_image out of the call, which then pays nothing for the adapter",
    r"prepare_ip_adapter_image_embeds|encode_image": "use the diffusers pipeline's own",
    r"enable_freeu": "FreeU changes the UNet, and cannot be compiled; use the diffusers pipeline for it",
    r"enable_vae_tiling": "remove the call: tiles change the picture, and images are decoded one by one",
    r"from_(pretrained|pipe|single_file)": "use compile_pipeline; one pipeline does every task",
    r"save_pretrained|push_to_hub": "a bundle is a folder: name it with compile_pipeline(pipe, out=FOLDER)",
    r"watermark": "no watermark is added; apply one to the images that you get",
    r"config": "pipe.bundle.manifest describes the model",
    r"dtype|device": "choose it at the build, as in compile_pipeline(pipe, device=..., dtype=...)",
}


def no_attribute(name: str, *, assigned: bool = False) -> UnsupportedError:
    fixes = (fix for pattern, fix in _ATTRIBUTES.items() if re.fullmatch(pattern, name))
    return UnsupportedError(
        f"pipe.{name} cannot be {'assigned' if assigned else 'read'} on a compiled pipeline",
        fix=next(fixes, f"see docs/diffusers.md for what it has, or {_BEFORE}"),
    )
