"""Each test runs on the modules' graphs and, as a slow test, on compiled modules."""

import pytest

from tests.support.twins import Twins


@pytest.fixture(scope="session", params=["graphs", pytest.param("compiled", marks=pytest.mark.slow)])
def is_compiled(request):
    return request.param == "compiled"


@pytest.fixture(scope="session")
def sd(is_compiled, tmp_path_factory):
    return Twins("sd-v1-5", tmp_path_factory.mktemp("sd"), is_compiled, controlnets=2, ip_adapter="base")


@pytest.fixture(scope="session")
def xl(is_compiled, tmp_path_factory):
    return Twins("sdxl", tmp_path_factory.mktemp("xl"), is_compiled, controlnets=1, ip_adapter="plus")


@pytest.fixture(scope="session")
def nine_channels(tmp_path_factory):
    return Twins("sd-v1-5-inpainting", tmp_path_factory.mktemp("inpainting"))
