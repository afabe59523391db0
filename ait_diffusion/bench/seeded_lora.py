"""A LoRA with seeded weights, for the cases that merge one."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from ait_diffusion.compile.example_inputs import RandomTensors
from ait_diffusion.runtime.adapters.lora import LoraRegistry
from ait_diffusion.runtime.bundle.bundle import Bundle


def write_seeded_lora(bundle: Bundle, path: Path, rank: int, seed: int) -> Path:
    """In kohya's format, for what it trains in a UNet by default: every GEMM of the transformer blocks."""
    random = RandomTensors(seed)
    tensors: dict[str, torch.Tensor] = {}
    for parameter, shape in LoraRegistry(bundle).shapes["unet"].items():
        if "attentions" in parameter and len(shape) > 1 and not parameter.startswith("controlnet."):
            rows, columns, *kernel = shape
            key = "lora_unet_" + parameter.removesuffix(".weight").replace(".", "_")
            up = random.normal((rows, rank, *kernel), torch.float16, std=0.1)
            down = random.normal((rank, columns, *kernel), torch.float16, std=columns**-0.5)
            alpha = torch.tensor(rank / 2, dtype=torch.float16)
            tensors |= {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down, f"{key}.alpha": alpha}
    save_file(tensors, path)
    return path
