"""Run by test_kernels.py in a process of its own: Triton chooses its interpreter at import."""

import json
import random
import sys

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


if __name__ == "__main__":
    interpreter._patch_lang_tensor = allow_loop_bounds
    results = {name: failures(name, int(sys.argv[1])) for name in SITES}
    print(json.dumps(results | {"large mean": large_mean_failures()}))
