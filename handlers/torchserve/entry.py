"""The module that TorchServe imports. It is copied to the root of the archive, beside the package.

It imports nothing until `initialize`, because TorchServe hides an ImportError behind one of its own.
"""

import logging
import os
import sys
from pathlib import Path
from typing import Any

# `ait-diffusion serve` sets these two.
ERROR_FILE = "AIT_DIFFUSION_ERROR_FILE"
VISIBLE_DEVICES = "AIT_DIFFUSION_VISIBLE_DEVICES"


class TorchServeEntry:
    def initialize(self, context: Any) -> None:
        sys.path.insert(0, context.system_properties["model_dir"])  # the archive's code, not the host's
        if VISIBLE_DEVICES in os.environ:
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[VISIBLE_DEVICES]
        try:
            from ait_diffusion.handlers.torchserve.handler import Handler

            self.handler = Handler(context)
        except Exception as error:
            explained = hasattr(error, "fix")
            message = str(error) if explained else f"{type(error).__name__}: {error}"
            logging.error("error: %s", message, exc_info=not explained)
            if path := os.environ.get(ERROR_FILE):
                draft = Path(f"{path}.{os.getpid()}")
                draft.write_text(message, encoding="utf-8")
                draft.replace(path)
            os._exit(1)  # an exception would bury the message under two tracebacks

    def handle(self, rows: list[dict[str, Any]], context: Any) -> list[bytes]:
        return self.handler.handle(rows)
