"""The response that runs a request, for as long as its client stays."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ait_diffusion.handlers import protocol
from ait_diffusion.handlers.protocol import HttpRequest, Reply, Result, Ticket
from ait_diffusion.handlers.service.model import Model


def as_response(reply: Reply) -> Response:
    retry = {"Retry-After": "1"} if reply.status == 503 else {}
    return Response(reply.body, reply.status, reply.headers | retry, reply.content_type)


class Generation(Response):
    """Its status is sent with the outcome or, for a stream, once the worker has accepted the request."""

    def __init__(
        self, model: Model, request: HttpRequest, reply: Callable[[Result | BaseException], Reply]
    ) -> None:
        super().__init__()
        self._model, self._request, self._reply = model, request, reply
        self._changed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, changed = asyncio.get_running_loop(), self._changed

        def wake(_: Ticket) -> None:
            loop.call_soon_threadsafe(changed.set)

        ticket = self._model.submit(self._request, wake if self._request.stream else None)
        ticket.when_ended(wake)
        disconnect = asyncio.ensure_future(receive())  # after the body, no other message can come
        disconnect.add_done_callback(lambda _: ticket.cancel())
        try:
            if await self._advances(ticket):
                await self._stream(ticket, send)
            else:
                await as_response(self._reply(ticket.outcome()))(scope, receive, send)
        finally:
            disconnect.cancel()

    async def _advances(self, ticket: Ticket) -> bool:
        """Wait for progress, or for the end."""
        await self._changed.wait()
        self._changed.clear()
        return not ticket.done()

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        async def send_line(line: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": line, "more_body": more})

        # nginx would otherwise hold the lines back.
        headers = [(b"content-type", protocol.JSON_LINES.encode()), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_line(protocol.progress_line(ticket))
        while await self._advances(ticket):
            await send_line(protocol.progress_line(ticket))
        await send_line(self._reply(ticket.outcome()).body, more=False)
