"""What clients send and get back, the same on every server. Imports no torch."""

import base64
import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from pydantic import Field, ValidationInfo, field_validator

from ait_diffusion.runtime.errors import (
    AitDiffusionError,
    DeviceError,
    DeviceMemoryError,
    ModuleError,
    RequestError,
)
from ait_diffusion.runtime.options import Options

MAX_BODY_BYTES = 16 * 2**20
MAX_FIELDS = 100
MAX_PIXELS = 64 * 512 * 512  # over all the images of one request
MAX_MESSAGE_CHARACTERS = 2000  # a message can repeat what the client sent
JSON = "application/json"
JSON_LINES = "application/x-ndjson"
HOW_TO_SEND = f"""send -H 'Content-Type: {JSON}' -d '{{"prompt": "..."}}', or the prompt as text/plain"""


class BusyError(AitDiffusionError):
    """The server has no room for this request now, or is shutting down."""


class TooLargeError(RequestError):
    """The body is past MAX_BODY_BYTES."""


# The most specific class comes first. The name labels the error in replies and in metrics.
_KINDS: list[tuple[type[BaseException], str, int]] = [
    (TooLargeError, "bad_request", 413),
    (RequestError, "bad_request", 400),
    (CancelledError, "cancelled", 499),
    (BusyError, "busy", 503),
    (DeviceMemoryError, "out_of_memory", 507),
    (DeviceError, "device", 503),
    (ModuleError, "module", 500),
    (BaseException, "internal", 500),
]


class ServedOptions(Options):
    """The options of a generation, and those of its files, which every server takes."""

    output_format: Literal["png", "jpeg", "webp"] = Field("png", description="The images' file format.")
    store_prompt: bool = Field(True, description="Whether a PNG's parameters include the prompts.")
    previews: bool = Field(False, description="Add small JPEGs of the unfinished image to a stream.")


class HttpRequest(ServedOptions):
    """Those, and the form of an HTTP reply."""

    stream: bool = Field(False, description="Reply with lines of JSON: progress, then the result.")
    response_format: Literal["png", "json"] | None = Field(
        None, description="By default one image comes back as its file, and several as JSON."
    )

    @field_validator("response_format")
    @classmethod
    def _png_holds_one_image(cls, value: str | None, earlier: ValidationInfo) -> str | None:
        if value == "png" and (
            earlier.data.get("num_images_per_prompt", 1) > 1 or earlier.data.get("stream")
        ):
            raise ValueError('"png" holds one image and no progress; use "json"')
        if value == "png" and earlier.data.get("output_format", "png") != "png":
            raise ValueError('"png" contradicts output_format; leave it out')
        return value


@dataclass(frozen=True)
class Result:
    images: list[bytes]  # files, in the request's output_format
    seeds: list[int]
    flagged: list[bool]
    warnings: list[str]


class Ticket(Future[Result]):
    """A request in flight. It can be cancelled until it ends."""

    def __init__(self, on_progress: "Callable[[Ticket], object] | None" = None) -> None:
        super().__init__()
        self.progress = (0, 0)  # steps done and steps in all, summed over the images, once accepted
        self._preview: bytes | None = None
        self._on_progress = on_progress

    def advance(self, step: int, steps: int, preview: bytes | None = None) -> None:
        self.progress, self._preview = (step, steps), preview or self._preview
        if self._on_progress:
            try:
                self._on_progress(self)
            except Exception as error:  # one client's trouble must not stop the thread that serves all
                self.end(error)

    def take_preview(self) -> bytes | None:
        """The latest preview, unless it has been taken already."""
        preview, self._preview = self._preview, None
        return preview

    def when_ended(self, callback: "Callable[[Ticket], object]") -> None:
        """The callback must not hold the ticket: the cycle would keep its images until a full collection."""
        self.add_done_callback(cast(Any, callback))

    def end(self, outcome: Result | BaseException) -> None:
        """Settle the ticket, unless a cancellation or another image's failure came first."""
        with suppress(InvalidStateError):
            if isinstance(outcome, Result):
                self.set_result(outcome)
            else:
                self.set_exception(for_clients(outcome))

    def outcome(self) -> Result | BaseException:
        """Wait for the end, and return what `end` was given."""
        try:
            return self.exception() or self.result()
        except CancelledError:
            return CancelledError("the request was cancelled")


@dataclass(frozen=True)
class Reply:
    status: int
    content_type: str
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


def read_body(body: bytes, content_type: str) -> dict[str, Any]:
    """The fields of an HTTP body: a JSON object, or text as the prompt."""
    check_size(len(body))
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type in ("application/x-www-form-urlencoded", "multipart/form-data"):
        raise RequestError(
            f"the body came as a form ({media_type})",
            cause="curl -d sends a form unless it is given a Content-Type",
            fix=HOW_TO_SEND,
        )
    try:
        text = body.decode("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise RequestError(f"the body is not UTF-8 text (byte {error.start})", fix=HOW_TO_SEND) from None
    if not text:
        raise RequestError("the body is empty", fix=HOW_TO_SEND)
    # Browsers label a JSON string text/plain, and nobody wants an image of it.
    if media_type != JSON and not re.match(r'\{\s*"', text):
        return {"prompt": text}
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise RequestError("the body must be a JSON object", fix=HOW_TO_SEND)
    if len(values) > MAX_FIELDS:
        raise RequestError(f"the body has {len(values)} fields, and the limit is {MAX_FIELDS}")
    return values


def classify(error: BaseException) -> tuple[str, int]:
    """The kind of an error, and its HTTP status."""
    return next((kind, status) for cls, kind, status in _KINDS if isinstance(error, cls))


def error_of_kind(kind: str, message: str) -> BaseException:
    """The reverse of `describe`."""
    classes = {name: cls for cls, name, _ in _KINDS if issubclass(cls, AitDiffusionError)}
    return classes.get(kind, AitDiffusionError)(message)


def for_clients(error: BaseException) -> AitDiffusionError:
    """A copy without build commands and folders, and without the traceback, which holds device memory."""
    if not isinstance(error, AitDiffusionError):
        return AitDiffusionError(f"internal error ({type(error).__name__}); see the server's log")
    message = re.sub(r"(?m)^fix: .*compile\.py.*", "", str(error)[:MAX_MESSAGE_CHARACTERS])
    return type(error)(re.sub(r"""(?<![^\s'"=(])/.*/""", "", message).strip())


def describe(outcome: Result | BaseException) -> dict[str, Any]:
    if isinstance(outcome, Result):
        return vars(outcome)
    return {"error": {"message": str(outcome)[:MAX_MESSAGE_CHARACTERS], "type": classify(outcome)[0]}}


def json_line(document: Mapping[str, Any]) -> bytes:
    """Files become base64."""
    return json.dumps(document, default=lambda file: base64.b64encode(file).decode()).encode() + b"\n"


def progress_line(ticket: Ticket) -> bytes:
    (step, steps), preview = ticket.progress, ticket.take_preview()
    return json_line({"step": step, "steps": steps, **({"preview": preview} if preview else {})})


def failure(error: BaseException) -> Reply:
    return Reply(classify(error)[1], JSON, json_line(describe(error)))


def reply(request: HttpRequest, outcome: Result | BaseException) -> Reply:
    if not isinstance(outcome, Result):
        return failure(outcome)
    if request.stream or request.response_format == "json" or len(outcome.images) > 1:
        return Reply(200, JSON, json_line(describe(outcome)))
    headers = {"X-Seed": str(outcome.seeds[0]), "X-Flagged": json.dumps(outcome.flagged[0])}
    if outcome.warnings:  # JSON escapes the line breaks and letters that a header cannot hold
        headers["X-Warnings"] = json.dumps([warning[:200] for warning in outcome.warnings[:3]])
    return Reply(200, f"image/{request.output_format}", outcome.images[0], headers)
