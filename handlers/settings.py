"""How `serve` listens, whichever server it runs."""

from dataclasses import dataclass

from ait_diffusion.handlers.ports import LOOPBACK

API_KEY = "AIT_DIFFUSION_API_KEY"
HEARTBEAT = "x-heartbeat-only"  # a header: this stream is only there to be cancelled, so it needs few lines
DRAIN_SECONDS = 25  # within the 30 that Kubernetes waits by default
FLUSH_SECONDS = 2  # after the drain, for the last replies to leave


@dataclass(frozen=True)
class Settings:
    key: str | None
    host: str = LOOPBACK
    port: int = 0  # 0 takes any that are free
    cors_origins: tuple[str, ...] = ()
    drain_seconds: float = DRAIN_SECONDS
