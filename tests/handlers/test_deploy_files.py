"""The Dockerfile and the Kubernetes example, which no test runs, agree with each other and with `serve`."""

import json
import re

import yaml

from ait_diffusion.cli import serve
from ait_diffusion.handlers.http.app import create_app
from tests.support.commands import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def serve_options():
    """The pod's command line, as `serve` reads it."""
    program, name, *flags = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", DOCKERFILE)[1])
    assert (program, name) == ("ait-diffusion", "serve")
    return serve.command.make_context(name, flags + CONTAINER["args"]).params


def test_the_service_reaches_the_port_that_serve_opens():
    options, (port,) = serve_options(), CONTAINER["ports"]
    assert (options["server"], options["host"], options["no_auth"]) == ("http", "0.0.0.0", False)
    assert port["containerPort"] == options["port"] and f"\nEXPOSE {options['port']}\n" in DOCKERFILE
    assert SERVICE["spec"]["ports"][0]["targetPort"] == port["name"]
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["template"]["metadata"]["labels"]


def test_the_grace_period_outlasts_the_drain():
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] > int(pause) + serve_options()["drain_seconds"]


def test_the_probes_ask_for_routes_that_need_no_key():
    routes = create_app({}, recorder=None, key="secret").openapi()["paths"]
    assert "security" in routes["/models"]["get"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert "security" not in routes[CONTAINER[probe]["httpGet"]["path"]]["get"]
