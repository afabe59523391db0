"""Embeddings and latents as a request gives them: a tensor, an array or the bytes of a .npy file."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ait_diffusion.runtime.errors import RequestError


def is_npy(value: Any) -> bool:
    return isinstance(value, bytes) and value.startswith(np.lib.format.MAGIC_PREFIX)


def to_tensor(name: str, value: Any) -> Tensor:
    """A copy on the host, in fp32. `name` is its option."""
    try:
        if isinstance(value, bytes):
            value = np.lib.format.read_array(io.BytesIO(value), allow_pickle=False)
        if isinstance(value, np.ndarray):
            value = value.copy()  # torch takes no reversed axis, and warns of a read-only array.
        tensor = torch.as_tensor(value).detach().to("cpu", torch.float32, copy=True)
    except Exception:
        raise RequestError(f"{name} must be a tensor, an array or a whole .npy file of numbers") from None
    if not tensor.isfinite().all():
        raise RequestError(f"{name} holds values that are not finite")
    return tensor


def read_tensor(name: str, value: Any, shapes: Sequence[Sequence[int]]) -> Tensor:
    """In one of `shapes`, which it may have with or without a batch axis of 1."""
    tensor = to_tensor(name, value)
    for shape in map(tuple, shapes):
        if tensor.shape in (shape, (1, *shape)) or (1, *tensor.shape) == shape:
            return tensor.reshape(shape)
    wanted = " or ".join(str(list(shape)) for shape in shapes)
    raise RequestError(f"{name} has shape {list(tensor.shape)}, and this model takes {wanted}")
