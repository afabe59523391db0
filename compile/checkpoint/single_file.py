"""Models in one file, with the original code's names: recognised by their keys, and given configurations."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ait_diffusion.compile import cache
from ait_diffusion.compile.checkpoint import hub
from ait_diffusion.compile.checkpoint.folder import INDEX
from ait_diffusion.compile.checkpoint.state_dict import SD2_TEXT, SDXL_TEXT, TURBO_TEXT, has_prefix
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.adapters.lora_keys import is_lora
from ait_diffusion.runtime.adapters.weight_files import read_weights
from ait_diffusion.runtime.errors import CheckpointError

SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
VOCABULARY_REPO = "stable-diffusion-v1-5/stable-diffusion-v1-5"  # Every family has the same vocabulary.
_FIRST_CONV = "model.diffusion_model.input_blocks.0.0.weight"
_FAMILIES = "use a whole SD 1, SD 2 or SDXL base checkpoint, or a diffusers folder"
_NOT_MODELS = {  # A start of a key: what the file is, and the option that takes it.
    ("control_model.", "controlnet_cond_embedding.", "input_hint_block."): ("a ControlNet", "--controlnet"),
    ("decoder.conv_in.",): ("a VAE", "--vae"),
    ("string_to_param", "emb_params", "emp_params", "clip_g"): ("a textual inversion", "--textual-inversion"),
}


def _architecture(path: Path, tensors: Mapping[str, Any]) -> str:
    if _FIRST_CONV not in tensors:
        kinds = [("a LoRA", "--lora")] if is_lora(tensors) else []
        for kind, option in kinds + [
            entry for marks, entry in _NOT_MODELS.items() if has_prefix(tensors, marks)
        ]:
            raise CheckpointError(
                f"{path.name} is {kind}, not a model", fix=f"give it with {option}, beside a --model"
            )
        cause = "it has no UNet; SD 3, Flux and other transformer models are not supported"
    elif has_prefix(tensors, "edm_mean"):
        cause = "it is a Playground model"
    elif has_prefix(tensors, SDXL_TEXT):
        return "sdxl"
    elif has_prefix(tensors, "model.diffusion_model.label_emb."):
        cause = "it is a refiner, an upscaler, or an SDXL UNet without its text encoders"
    elif has_prefix(tensors, (SD2_TEXT, TURBO_TEXT)):
        return "sd-v2-1"
    elif has_prefix(tensors, "cond_stage_model.transformer."):
        return "sd-v1-5"
    else:
        cause = "it has no text encoder"
    raise CheckpointError(f"{path.name} is not of a supported family", cause=cause, fix=_FAMILIES)


def describe(path: Path, prediction_type: str | None, token: str | None) -> Path:
    """A diffusers folder with all that the file lacks: configurations, tokenizers and a scheduler."""
    from ait_diffusion.compile.checkpoint.configs import MODEL_CONFIGS, meta_models

    tensors, metadata = read_weights(path)
    architecture = _architecture(path, tensors)
    config, channels = MODEL_CONFIGS[architecture], tensors[_FIRST_CONV].shape[1]
    unet, (scheduler, noise) = config["unet"] | {"in_channels": channels}, config["scheduler"]
    stated = {"v": "v_prediction", "epsilon": "epsilon"}.get(metadata.get("modelspec.prediction_type", ""))
    prediction_type = prediction_type or ("v_prediction" if "v_pred" in tensors else stated)
    is_turbo = has_prefix(tensors, TURBO_TEXT) or "turbo" in metadata.get("modelspec.architecture", "")
    if architecture == "sd-v2-1" and not (prediction_type or is_turbo or channels == 9):
        raise CheckpointError(
            f"{path.name} is an SD 2 model that does not say what it predicts",
            cause="the wrong choice draws noise, and the weights look the same for both",
            fix="add --prediction-type v_prediction for a 768-pixel model, or epsilon for a 512-pixel one",
        )
    noise = noise | {"prediction_type": prediction_type or "epsilon"}
    if architecture == "sd-v2-1" and prediction_type != "v_prediction":
        unet["sample_size"] = MODEL_CONFIGS["sd-v1-5"]["unet"]["sample_size"]
    if is_turbo or "ztsnr" in tensors:
        noise |= {"timestep_spacing": "trailing", "rescale_betas_zero_snr": "ztsnr" in tensors}
        scheduler = "EulerDiscreteScheduler"
    config = config | {"unet": unet, "scheduler": (scheduler, noise)}

    def write(folder: Path) -> None:
        index: dict[str, Any] = {"_class_name": config["pipeline"], "scheduler": ["diffusers", scheduler]}
        for part, network in meta_models(config).items():
            is_text = part.startswith("text_encoder")
            (network.config.save_pretrained if is_text else network.save_config)(folder / part)
            index[part] = ["transformers" if is_text else "diffusers", type(network).__name__]
        for part, pad_token in config["pad_tokens"].items():
            _tokenizer(pad_token, token).save_pretrained(folder / part)
            index[part] = ["transformers", "CLIPTokenizer"]
        (folder / "scheduler").mkdir()
        settings = noise | {"_class_name": scheduler, "clip_sample": False, "set_alpha_to_one": False}
        (folder / "scheduler/scheduler_config.json").write_text(json.dumps(settings))
        (folder / INDEX).write_text(json.dumps(index))

    return _cached_folder(config, write)


def describe_controlnet(unet: dict[str, Any]) -> Path:
    """A folder with the configuration of the usual ControlNet for this UNet."""
    from ait_diffusion.compile.checkpoint.configs import meta_controlnet

    return _cached_folder(("controlnet", unet), lambda folder: meta_controlnet(unet).save_config(folder))


def _tokenizer(pad_token: str, token: str | None) -> Any:
    from transformers import CLIPTokenizer

    from ait_diffusion.compile.checkpoint.tokenizer import POSITIONS, check_merges, installed_tokenizer

    if (tokenizer := installed_tokenizer(pad_token)) is not None:
        return tokenizer
    vocab, merges = hub.download_vocabulary(VOCABULARY_REPO, token)
    tokenizer = CLIPTokenizer(vocab=vocab, merges=merges, pad_token=pad_token, model_max_length=POSITIONS)
    check_merges(tokenizer, Path(merges))
    return tokenizer


def _cached_folder(content: object, write: Callable[[Path], object]) -> Path:
    folder = paths.cache() / "configs" / cache.make_key(content, version("diffusers"))
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            write(scratch)
            with suppress(OSError):  # Another build wrote it first.
                scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder
