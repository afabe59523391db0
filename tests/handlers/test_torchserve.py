"""A real TorchServe on a real archive, started by `ait-diffusion serve` with a 4 GB container's heap."""

import stat

import psutil
import pytest
from click.testing import CliRunner

from ait_diffusion.cli.bench import command as bench
from ait_diffusion.handlers.torchserve import archive
from ait_diffusion.runtime.errors import AitDiffusionError
from tests.handlers.application import DRAIN, Application
from tests.support.servers import descendants, serving

KEY = "a-fixed-key"


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a store")
    archive.package(bundle, folder / "art.mar")
    env = {"AIT_DIFFUSION_API_KEY": KEY, "JAVA_TOOL_OPTIONS": "-XX:MaxRAM=4g"}
    with serving(folder, "--mar", folder / "art.mar", *DRAIN, env=env) as server:
        server.prefix, server.metrics_headers = "", server.headers
        yield server


def test_a_fixed_key_is_used_and_stays_out_of_the_output(server):
    assert server.key == KEY and KEY not in "".join(server.printed)


def test_it_listens_on_loopback_only_and_keeps_its_log_private(server):
    addresses = [
        connection.laddr.ip
        for process in [psutil.Process(server.process.pid), *descendants(server.process.pid)]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert addresses and {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert stat.S_IMODE(server.log.stat().st_mode) == 0o600


def test_bench_reports_on_a_server_and_fails_when_requests_do(server):
    arguments = ["--server", server.url, "--case", "steps=2", "--requests", "4", "--concurrency", "2"]
    result = CliRunner().invoke(bench, arguments, env={"AIT_DIFFUSION_API_KEY": KEY})
    assert result.exit_code == 0 and "images/s, p50" in result.output
    with pytest.raises(AitDiffusionError, match=r"(?s)4 of 4 requests failed.*API key"):
        CliRunner().invoke(bench, [*arguments, "--key", "wrong"], catch_exceptions=False)


class TestApplication(Application):
    pass
