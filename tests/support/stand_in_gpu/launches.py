"""What reaches the stand-in's driver, and what a launch of one of our kernels must look like there."""

import ctypes
import re
import struct
from contextlib import contextmanager

from torch import Tensor

from ait_diffusion.compile.kernels.tma import TmaTensor

ADDRESS = 1 << 32  # No size or stride is as large.


@contextmanager
def driver_events():
    """Yields a list that gains the words of each of the stand-in's reports."""
    events, set_hook = [], ctypes.CDLL("libcuda.so.1").stand_in_set_hook
    hook = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda line: events.append(line.decode().split()))
    set_hook(hook)
    try:
        yield events
    finally:
        set_hook(None)


class Launches:
    """Puts both in one form: kernel, grid, threads and parameters.

    An address is a weight's name and offset, or just "activation". Parameters of 0 and 1 are left out,
    since a compiler may make them constants, and it adds null scratch pointers.
    """

    def __init__(self, weights):
        self._weights = weights

    def seen(self, events):
        found = []
        for kind, *words in events:
            if kind == "launch" and (name := re.match(r"aitd_\w+?(?=__|$)", words[0])):
                found.append(self._form(name[0], map(int, words[1:5]), self._parameters(words[5:])))
        return found

    def expected(self, launch):
        parameters = []
        for parameter in launch.kernel.params:
            value = launch.args[parameter.name]
            if isinstance(value, TmaTensor):
                tensor, row_bytes = value.tensor, min(2 * value.box[-1], 128)
                strides = [2 * stride for stride in tensor.stride()[:-1]]
                box, swizzle = [*value.box[:-1], row_bytes // 2], {32: 1, 64: 2, 128: 3}[row_bytes]
                parameters += [self._tensor_map(tensor.data_ptr(), tensor.shape, strides, box, swizzle)]
            elif value is not None and not parameter.is_constexpr:
                parameters.append(self._address(value.data_ptr()) if isinstance(value, Tensor) else value)
        grid = (*launch.grid, 1, 1)[:3]
        return self._form(launch.kernel.__name__, [*grid, 32 * launch.num_warps], parameters)

    def _form(self, kernel, numbers, parameters):
        return repr((kernel, *numbers, [value for value in parameters if value not in (0, 1)]))

    def _parameters(self, words):
        """Each tensor map is followed by its shape and strides again, which our kernels never read."""
        while words:
            yield (value := self._decode(words[0]))
            words = words[1 + 2 * len(value["shape"]) if isinstance(value, dict) else 1 :]

    def _decode(self, text):
        data = bytes.fromhex(text)
        if len(data) <= 8:
            number = int.from_bytes(data, "little")
            return self._address(number) if number >= ADDRESS else number
        address, _, swizzle, rank, *words = struct.unpack("16Q", data)
        shape, strides, box = (words[start : start + rank][::-1] for start in (0, 4, 8))
        return self._tensor_map(address, shape, strides[:-1], box, swizzle)

    def _tensor_map(self, address, shape, strides, box, swizzle):
        return {
            "at": self._address(address),
            "shape": [*shape],
            "strides": strides,
            "box": box,
            "swizzle": swizzle,
        }

    def _address(self, address):
        for name, weight in self._weights.items():
            if 0 <= address - weight.data_ptr() < weight.nbytes:
                return f"{name}+{address - weight.data_ptr()}"
        return "activation"
