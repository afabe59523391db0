"""Request bodies, read within a bound on the memory that they take together."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from ait_diffusion.handlers import protocol
from ait_diffusion.handlers.service.admission import MAX_UPLOAD_BYTES, fits, too_many_uploads
from ait_diffusion.runtime.errors import RequestError

UPLOAD_SECONDS = 120  # so that a client that stalls gives its share back


class BodyReader:
    FORM = "multipart/form-data"

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # of the bodies that are being read

    async def fields(self, http: Request) -> dict[str, Any]:
        async with self._reading(http) as chunks:
            body = b"".join([chunk async for chunk in chunks])
        return protocol.read_body(body, http.headers.get("content-type", ""))

    @asynccontextmanager
    async def form(self, http: Request) -> AsyncIterator[list[tuple[str, str | bytes]]]:
        """The name and the text or file of each part. They count against the bound until the block ends."""
        if not http.headers.get("content-type", "").lower().startswith(self.FORM):
            raise RequestError(f"the body must be {self.FORM}", fix="send curl -F image=@FILE -F prompt=TEXT")
        async with self._reading(http) as chunks:
            limit = protocol.MAX_FIELDS
            try:
                form = await MultiPartParser(http.headers, chunks, max_files=limit, max_fields=limit).parse()
            except MultiPartException as error:
                raise RequestError(f"the form cannot be read: {error.message}") from None
            parts = [(k, v if isinstance(v, str) else await v.read()) for k, v in form.multi_items()]
            await form.close()
            yield parts

    @asynccontextmanager
    async def _reading(self, http: Request) -> AsyncIterator[AsyncGenerator[bytes, None]]:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                yield self._chunks(http)
        except (TimeoutError, ClientDisconnect):
            raise RequestError(f"the body did not arrive whole within {UPLOAD_SECONDS} seconds") from None
        finally:
            self._sizes.pop(id(http), None)

    async def _chunks(self, http: Request) -> AsyncGenerator[bytes, None]:
        declared, received = int(http.headers.get("content-length", 0)), 0
        self._reserve(http, declared)
        async for chunk in http.stream():
            if (received := received + len(chunk)) > declared:
                self._reserve(http, received)
            yield chunk

    def _reserve(self, http: Request, size: int) -> None:
        protocol.check_size(size)
        self._sizes.pop(id(http), None)
        if not fits(size, self._sizes.values(), MAX_UPLOAD_BYTES):
            raise too_many_uploads()
        self._sizes[id(http)] = size
