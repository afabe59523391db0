"""Run by test_kernels.py in a process of its own: Triton chooses its interpreter at import."""

import json
import random
import sys

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ait_diffusion.compile.autotune.candidates import KERNELS
from ait_diffusion.compile.autotune.trial import Trial
from tests.compile.kernels.shapes import A100, SIGNATURES


def failures(name, most):
    signature = SIGNATURES[name]
    options = list(dict.fromkeys(KERNELS[signature.op].candidates(A100, **signature.empty_args())))
    random.Random(name).shuffle(options)
    # One that takes two launches, where there is one.
    options.insert(
        0, max(options, key=lambda option: getattr(option, "split_k", getattr(option, "num_chunks", 1)) > 1)
    )
    trial = Trial(signature, "cpu")
    return [repr(option) for option in list(dict.fromkeys(options))[:most] if not trial.matches(option)]


def large_mean_failures():
    """The trained VAE feeds GroupNorm values above 2,000, whose squares hide their variance."""
    signature = SIGNATURES["group norm"]
    args = signature.example("cpu")
    args["sources"][0] += 2000
    trial = Trial(signature, "cpu", args)
    return [
        repr(option) for option in KERNELS[signature.op].candidates(A100, **args) if not trial.matches(option)
    ]


def allow_loop_bounds(tensor, scope, original=interpreter._patch_lang_tensor):
    """The interpreter of Triton 3.6 calls int() on arrays of one element, which numpy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def compare_as_booleans(builder, lhs, rhs, op, original=interpreter.InterpreterBuilder.binary_op):
    """The interpreter gives a comparison its operands' type, which Triton 3.9 then refuses as a mask."""
    result = original(builder, lhs, rhs, op)
    is_comparison = op in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
    return interpreter.TensorHandle(result.data.astype(bool), tl.int1) if is_comparison else result


if __name__ == "__main__":
    interpreter.InterpreterBuilder.binary_op = compare_as_booleans
    interpreter._patch_lang_tensor = allow_loop_bounds
    results = {name: failures(name, int(sys.argv[1])) for name in SIGNATURES}
    print(json.dumps(results | {"large mean": large_mean_failures()}))
