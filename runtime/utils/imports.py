"""Importing diffusers and transformers: safely from several threads, and no more of them than is needed."""

import importlib
import sys
import threading
from types import ModuleType
from typing import Any

# Both import their classes at first use, and that is not safe from two threads. This is held wherever the
# runtime may be the first to import either library or to use one of their classes.
lazy_imports = threading.RLock()
DYNAMO = "torch._dynamo"


def import_diffusers() -> ModuleType:
    """With `lazy_imports` held. It imports Dynamo, which takes as long as torch, for a decorator of its
    networks. Schedulers have no use for that, so it is put off until the decorator is called.
    """
    stand_in = _DeferredDynamo(DYNAMO)
    if "diffusers" not in sys.modules:
        sys.modules.setdefault(DYNAMO, stand_in)
    try:
        return importlib.import_module("diffusers")
    finally:
        stand_in.withdraw()


class _DeferredDynamo(ModuleType):
    """Any other use of it, such as by another thread meanwhile, gets the real module."""

    def __getattr__(self, name: str) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == "diffusers.utils.torch_utils":
            if name == "allow_in_graph":
                return lambda decorated: self._real().allow_in_graph(decorated)
            if name == "__path__":  # Python asks for this in every `from ... import`.
                raise AttributeError(name)
        return getattr(self._real(), name)

    def withdraw(self) -> None:
        if sys.modules.get(DYNAMO) is self:
            sys.modules.pop(DYNAMO, None)

    def _real(self) -> ModuleType:
        self.withdraw()
        return importlib.import_module(DYNAMO)
