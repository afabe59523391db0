"""Run by test_kernels.py in a process of its own: Triton chooses its interpreter at import."""

import json
import random
import sys

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ait_diffusion.compile.kernels.candidates import KERNELS
from ait_diffusion.compile.kernels.trial import Trial
from tests.kernels.shapes import A100, SITES


def failures(name, most):
    site = SITES[name]
    options = list(dict.fromkeys(KERNELS[site.op].candidates(A100, **site.shapes())))
    random.Random(name).shuffle(options)
    # One that takes two launches, where there is one.
    options.insert(
        0, max(options, key=lambda option: getattr(option, "splits", getattr(option, "chunks", 1)) > 1)
    )
    trial = Trial(site, "cpu")
    return [repr(option) for option in list(dict.fromkeys(options))[:most] if not trial.matches(option)]


def large_mean_failures():
    """The trained VAE feeds GroupNorm values above 2,000, whose squares hide their variance."""
    site = SITES["group norm"]
    args = site.example("cpu")
    args["sources"][0] += 2000
    trial = Trial(site, "cpu", args)
    return [repr(option) for option in KERNELS[site.op].candidates(A100, **args) if not trial.matches(option)]


def allow_loop_bounds(tensor, scope, stock=interpreter._patch_lang_tensor):
    """The interpreter of Triton 3.6 calls int() on arrays of one element, which numpy 2.4 refuses."""
    stock(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def compare_as_booleans(builder, lhs, rhs, op, stock=interpreter.InterpreterBuilder.binary_op):
    """The interpreter gives a comparison its operands' type, which Triton 3.9 then refuses as a mask."""
    result = stock(builder, lhs, rhs, op)
    is_comparison = op in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
    return interpreter.TensorHandle(result.data.astype(bool), tl.int1) if is_comparison else result


if __name__ == "__main__":
    interpreter.InterpreterBuilder.binary_op = compare_as_booleans
    interpreter._patch_lang_tensor = allow_loop_bounds
    results = {name: failures(name, int(sys.argv[1])) for name in SITES}
    print(json.dumps(results | {"large mean": large_mean_failures()}))
