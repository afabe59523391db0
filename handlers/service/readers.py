"""The threads that read admitted requests, in three lanes, so that none waits behind a slower kind."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ait_diffusion.handlers.protocol import Ticket
from ait_diffusion.handlers.service.admission import too_many_uploads, uploads
from ait_diffusion.runtime.options import Options
from ait_diffusion.runtime.sampling.image_files import count_pixels

LARGE_PIXELS = 4096 * 4096  # decoding more takes seconds and up to gigabytes, however small the file
MAX_LARGE = 8  # requests with that many, of which one is read while the others wait


class Readers:
    def __init__(self, read: Callable[[Ticket], None], start_thread: Callable[[], None]) -> None:
        self._read = read
        self._plain = ThreadPoolExecutor(2, "ait-read", start_thread)
        self._uploads = ThreadPoolExecutor(2, "ait-read-upload", start_thread)
        self._large = ThreadPoolExecutor(1, "ait-read-large", start_thread)
        self._large_places = threading.Semaphore(MAX_LARGE)

    def submit(self, ticket: Ticket, options: Options) -> None:
        if files := uploads(options):
            self._uploads.submit(self._read_upload, ticket, files)
        else:
            self._plain.submit(self._read, ticket)

    def shutdown(self) -> None:
        for lane in (self._plain, self._uploads, self._large):
            lane.shutdown()

    def _read_upload(self, ticket: Ticket, files: list[bytes]) -> None:
        if sum(map(count_pixels, files)) <= LARGE_PIXELS:
            self._read(ticket)
        elif self._large_places.acquire(blocking=False):
            self._large.submit(self._read, ticket).add_done_callback(lambda _: self._large_places.release())
        else:
            ticket.end(too_many_uploads())
