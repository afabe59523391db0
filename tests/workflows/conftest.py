import pytest

pytest.register_assert_rewrite("tests.workflows.support")

from tests.workflows.support import Model  # noqa: E402


def _model(layout, controlnet=False):
    @pytest.fixture(scope="package")
    def fixture(tmp_path_factory):
        return Model(layout, tmp_path_factory.mktemp(layout), controlnet)

    return fixture


sd15 = _model("sd-v1-5")
sd21 = _model("sd-v2-1", controlnet=True)
sdxl = _model("sdxl", controlnet=True)
inpainting = _model("sd-v1-5-inpainting", controlnet=True)
lcm = _model("lcm")


@pytest.fixture
def model(request):
    """For tests that are parametrized, indirectly, by the names above."""
    return request.getfixturevalue(request.param)
