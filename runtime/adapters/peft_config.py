"""The settings that PEFT keeps in a file beside a LoRA's weights, and diffusers in their metadata."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ait_diffusion.runtime.adapters.weight_files import read_start
from ait_diffusion.runtime.errors import CheckpointError

PEFT_TYPES = ("LORA", "LOHA", "LOKR")


def read_peft_configs(path: Path, metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """By checkpoint part. Each is empty for another trainer's file."""
    beside = path.with_name("adapter_config.json")
    try:
        shared = json.loads(read_start(beside)) if path.stem == "adapter_model" and beside.exists() else {}
        configs: dict[str, dict[str, Any]] = defaultdict(lambda: dict(shared))
        stated = json.loads(metadata.get("lora_adapter_metadata", "{}"))
        shared |= {key: value for key, value in stated.items() if "." not in key}
        for key, value in stated.items():
            part, _, name = key.partition(".")
            configs[part][name] = value
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"the settings of the LoRA {path.name} are damaged", cause=str(error)) from None
    if (kind := shared.get("peft_type", "LORA")) not in PEFT_TYPES:
        raise CheckpointError(
            f"{path.name} is PEFT's {kind}, which is not supported", fix="merge it with PEFT"
        )
    return configs


def peft_scale(config: Mapping[str, Any], layer: str, rank: int | None) -> float:
    """`rank` is None where the tensors do not show it."""

    def setting(patterns: str, default: Any) -> Any:
        own = (config.get(patterns) or {}).items()
        return next((value for key, value in own if re.fullmatch(rf"(.*\.)?({key})", layer)), default)

    if not (rank := rank or setting("rank_pattern", config.get("r"))):
        return 1
    alpha = setting("alpha_pattern", config.get("lora_alpha", config.get("alpha", rank)))
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
