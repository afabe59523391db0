"""The Triton model for HTTP and unary gRPC calls, which a decoupled model cannot take.

It is copied into the repository as model.py, and passes each request on to the streaming model.
"""

import json
import threading
from typing import Any

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._target = json.loads(arguments["model_config"])["parameters"]["target"]["string_value"]

    def execute(self, requests: list[Any]) -> None:
        # Returning at once lets the next request join the batch while these are still being generated.
        for request in requests:
            call = pb.InferenceRequest(
                model_name=self._target,
                inputs=request.inputs(),
                requested_output_names=list(request.requested_output_names()),
                parameters={"forwarded": True},
            )
            threading.Thread(target=_forward, args=[call, request.get_response_sender()], daemon=True).start()


def _forward(call: Any, sender: Any) -> None:
    try:
        answer, *_ = call.exec(decoupled=True)
        if answer.has_error():  # a call between models loses the error's code, so it leads the message
            code, bar, message = answer.error().message().partition("|")
            known = pb.TritonError(message, getattr(pb.TritonError, code)) if bar else answer.error()
            response = pb.InferenceResponse(error=known)
        else:
            response = pb.InferenceResponse(answer.output_tensors())
    except Exception as error:
        response = pb.InferenceResponse(error=pb.TritonError(str(error)))
    sender.send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
