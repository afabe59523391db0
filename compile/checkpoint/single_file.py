"""Models in one file, with the original code's names: recognised by their keys, converted by diffusers."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from ait_diffusion.compile import cache
from ait_diffusion.compile.checkpoint import hub
from ait_diffusion.compile.checkpoint.folder import INDEX
from ait_diffusion.runtime import paths
from ait_diffusion.runtime.adapters.lora_keys import parse_key
from ait_diffusion.runtime.adapters.weight_files import read_weights
from ait_diffusion.runtime.errors import CheckpointError

SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
VOCABULARY_REPO = "stable-diffusion-v1-5/stable-diffusion-v1-5"  # Every family has the same vocabulary.
_FIRST_CONV = "model.diffusion_model.input_blocks.0.0.weight"
_SD2_TEXT, _SDXL_TEXT = "cond_stage_model.model.", "conditioner.embedders.1.model."
_TURBO_TEXT = "conditioner.embedders.0.model."  # SD 2's encoder in SD Turbo, and the SDXL refiner's only one.
_FAMILIES = "use a whole SD 1, SD 2 or SDXL base checkpoint, or a diffusers folder"
_NOT_MODELS = {  # A start of a key: what the file is, and the option that takes it.
    ("control_model.", "controlnet_cond_embedding.", "input_hint_block."): ("a ControlNet", "--controlnet"),
    ("decoder.conv_in.",): ("a VAE", "--vae"),
    ("string_to_param", "emb_params", "clip_g"): ("a textual inversion", "--textual-inversion"),
}


def _has(tensors: Mapping[str, Any], prefix: str | tuple[str, ...]) -> bool:
    return any(key.startswith(prefix) for key in tensors)


def _architecture(path: Path, tensors: Mapping[str, Any]) -> str:
    if _FIRST_CONV not in tensors:
        kinds = [("a LoRA", "--lora")] if any(map(parse_key, tensors)) else []
        for kind, option in kinds + [entry for marks, entry in _NOT_MODELS.items() if _has(tensors, marks)]:
            raise CheckpointError(
                f"{path.name} is {kind}, not a model", fix=f"give it with {option}, beside a --model"
            )
        cause = "it has no UNet; SD 3, Flux and other transformer models are not supported"
    elif _has(tensors, "edm_mean"):
        cause = "it is a Playground model"
    elif _has(tensors, _SDXL_TEXT):
        return "sdxl"
    elif _has(tensors, "model.diffusion_model.label_emb."):
        cause = "it is a refiner, an upscaler, or an SDXL UNet without its text encoders"
    elif _has(tensors, (_SD2_TEXT, _TURBO_TEXT)):
        return "sd-v2-1"
    elif _has(tensors, "cond_stage_model.transformer."):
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
    is_turbo = _has(tensors, _TURBO_TEXT) or "turbo" in metadata.get("modelspec.architecture", "")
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


def find_weights(path: Path, part: str, meta_model: Any, config: dict[str, Any]) -> dict[str, Tensor]:
    """The part's tensors under the names that `meta_model` has. They are mapped, so this reads little."""
    tensors = {key: value for key, value in read_weights(path)[0].items() if isinstance(value, Tensor)}
    wanted = meta_model.state_dict()
    if not wanted.keys() <= tensors.keys():
        try:
            tensors = _convert(tensors, part, meta_model, config)
        except KeyError as error:
            raise _misfit(path, part, f"it has no {error.args[0]}") from None
    if wrong := [
        key
        for key in wanted
        if key not in tensors or tensors[key].squeeze().shape != wanted[key].squeeze().shape
    ]:
        raise _misfit(path, part, f"{len(wrong)} are missing or of another shape: {', '.join(wrong[:3])}")
    return {key: tensors[key].reshape(x.shape) for key, x in wanted.items()}


def fill(meta_model: Any, weights: dict[str, Tensor], dtype: torch.dtype) -> nn.Module:
    meta_model.load_state_dict({key: x.to(dtype) for key, x in weights.items()}, assign=True)
    for layer in meta_model.modules():
        if hasattr(layer, "position_ids"):  # The one buffer, which no file holds.
            layer.position_ids = torch.arange(layer.position_ids.shape[-1])[None]
    return meta_model


def _convert(
    tensors: dict[str, Tensor], part: str, meta_model: Any, config: dict[str, Any]
) -> dict[str, Tensor]:
    from diffusers.loaders import single_file_utils as converters

    if part == "unet":
        return converters.convert_ldm_unet_checkpoint(tensors, config)
    if part == "vae":
        return converters.convert_ldm_vae_checkpoint(tensors, config)
    if part == "controlnet":
        return converters.convert_controlnet_checkpoint(tensors, config)
    prefixes = [_SDXL_TEXT] if part == "text_encoder_2" else [_SD2_TEXT, _TURBO_TEXT]
    if prefix := next((prefix for prefix in prefixes if _has(tensors, prefix)), None):
        found = converters.convert_open_clip_checkpoint(meta_model, tensors, prefix)
    else:
        found = converters.convert_ldm_clip_checkpoint(tensors)
    # Old files have no "text_model." in their names, and nor does the class without a projection.
    found = {key.removeprefix("text_model."): value for key, value in found.items()}
    return found | {f"text_model.{key}": value for key, value in found.items()}


def _misfit(path: Path, part: str, cause: str) -> CheckpointError:
    fix = "use a file made for this model's family" + (", or add --vae" if part == "vae" else "")
    return CheckpointError(f"{path.name} does not hold the weights of this {part}", cause=cause, fix=fix)


def _tokenizer(pad_token: str, token: str | None) -> Any:
    from transformers import CLIPTokenizer

    from ait_diffusion.compile.checkpoint.tokenizer import POSITIONS, installed_tokenizer

    if (tokenizer := installed_tokenizer(pad_token)) is not None:
        return tokenizer
    vocab, merges = hub.download_vocabulary(VOCABULARY_REPO, token)
    return CLIPTokenizer(vocab=vocab, merges=merges, pad_token=pad_token, model_max_length=POSITIONS)


def _cached_folder(content: object, write: Callable[[Path], object]) -> Path:
    folder = paths.cache() / "configs" / cache.make_key(content, diffusers.__version__)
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
