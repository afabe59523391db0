"""The page at /, in Chromium, on a real server. The tests share both."""

import base64
import io
import os
import shutil

import pytest
from PIL import Image

from ait_diffusion.bench.seeded_lora import write_seeded_lora
from ait_diffusion.handlers.packaging import with_loras
from ait_diffusion.handlers.protocol import HttpRequest
from tests.support.editing import edit_json
from tests.support.servers import QUICK, assert_same, descendants, metric, pixels, post, serving, until

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on the PATH"),
]
webdriver = pytest.importorskip("selenium.webdriver")
Keys = webdriver.Keys
FLAGS = "headless disable-gpu disable-quic disable-background-networking disable-component-update"


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    """Two models: sd has a LoRA, and plain has none and cannot start from a picture."""
    home = tmp_path_factory.mktemp("home")
    plain = shutil.copytree(bundle.path, home / "plain")
    edit_json(plain / "manifest.json", lambda fields: fields["modules"].pop("vae_encoder"))
    lora = write_seeded_lora(bundle, home / "ink.safetensors", rank=4, seed=0)
    with (
        with_loras(bundle, {"ink": lora}) as full,
        serving(home, "--server", "http", "--bundle", f"sd={full.path}", "--bundle", plain) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in FLAGS.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        yield browser


class Page:
    def __init__(self, browser, downloads):
        self.browser, self.downloads = browser, downloads

    def __getitem__(self, name):
        return self.browser.find_element("css selector", f"#{name}, [name={name}], [data-lora={name}]")

    def press(self, *keys):
        webdriver.ActionChains(self.browser).send_keys(*keys).perform()

    def fill(self, **values):
        for name, value in values.items():
            if self[name].tag_name != "select":
                self[name].clear()
            self[name].send_keys(str(value))

    def finish(self):
        until(lambda: not self["cancel"].is_enabled())
        return self["status"].text

    def generate(self, **values):
        self.fill(**values)
        self["generate"].click()
        return self.finish()

    def start_a_long_one(self):
        """Returns at its first preview."""
        self.fill(prompt="a circle", num_inference_steps=500, width=256, height=256)
        self["generate"].click()
        until(lambda: self["picture"].get_property("naturalWidth"))

    def download(self):
        for path in self.downloads.iterdir():
            path.unlink()
        self["download"].click()
        path = self.downloads / self["download"].get_attribute("download")
        until(lambda: path.exists() and path.stat().st_size)
        return path.read_bytes()


@pytest.fixture
def page(server, browser, tmp_path):
    """A new tab, at the link that `serve` printed. It may raise no exception and break no security policy."""
    browser.switch_to.new_window("tab")
    browser.set_window_size(1280, 1000)
    (downloads := tmp_path / "downloads").mkdir()
    browser.execute_cdp_cmd("Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(downloads)})
    browser.get(server.page)
    page = Page(browser, downloads)
    until(page["prompt"].is_displayed)
    yield page
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []
    browser.close()
    browser.switch_to.window(browser.window_handles[0])


def test_the_link_and_the_keyboard_are_enough_for_a_picture(page, server, expected):
    assert page.browser.current_url == f"{server.root}/"
    page.press("a red circle on blue", Keys.ENTER)
    seconds, _, _, _, seed = page.finish().split()
    assert float(seconds) > 0 and page["picture"].get_property("naturalWidth") == 128
    assert_same([page.download()], expected({"prompt": "a red circle on blue", "seed": int(seed)}))

    page["prompt"].send_keys(Keys.TAB)
    page.press(Keys.TAB, Keys.ENTER)  # Past Generate, to Reuse seed.
    assert page["seed"].get_property("value") == seed
    loaded = page.browser.execute_script("return performance.getEntriesByType('resource').map(e => e.name)")
    assert loaded and all(url.startswith(f"{server.root}/") for url in loaded)


def test_every_option_reaches_the_server(page, server):
    options = QUICK | {"negative_prompt": "green", "width": 96, "height": 64, "guidance_scale": 2.5}
    options |= {"scheduler": "ddim", "output_format": "webp"}
    page.generate(**options, ink=0.8)
    file = page.download()
    assert Image.open(io.BytesIO(file)).format == "WEBP"
    assert_same([file], [post(server, options | {"loras": {"ink": 0.8}}).content])
    assert (pixels(file) != pixels(post(server, options).content)).any()


def test_a_result_can_be_started_from_masked_and_brought_back(page, server, tmp_path):
    assert not page["strength"].is_displayed()
    page.generate(**QUICK)
    first = page.download()
    page["reuse-picture"].click()
    Image.linear_gradient("L").save(mask := tmp_path / "mask.png")
    options = QUICK | {"prompt": "a green square on white", "strength": 0.9}
    page.generate(**options, mask_image=mask)
    files = {"image": first, "mask_image": mask.read_bytes()}
    options |= {name: base64.b64encode(file).decode() for name, file in files.items()}
    assert_same([page.download()], [post(server, options).content])

    page["history"].find_elements("tag name", "button")[-1].click()
    assert page.download() == first
    page["img2img"].find_element("tag name", "button").click()  # Remove: the strength and mask go with it.
    page.generate(**QUICK)
    assert_same([page.download()], [first])


@pytest.mark.parametrize("by", ["button", "key"])
def test_the_picture_forms_until_it_is_cancelled(page, server, by):
    def cancelled():
        return metric(server.metrics, "ait_errors_total", "cancelled", server.headers)

    before = cancelled()
    page.start_a_long_one()
    assert page["picture"].is_displayed() and page["status"].text.startswith("Step ")
    page["cancel"].click() if by == "button" else page.press(Keys.ESCAPE)
    assert page.finish() == "Cancelled" and not page["error"].text
    until(lambda: cancelled() == before + 1)


def test_prompts_and_the_servers_messages_are_shown_as_text(page, server):
    for change in ({"num_inference_steps": 501}, {"prompt": "<lora:ink:x>"}):
        assert page.generate(**QUICK | change) == "Failed"
        assert page["error"].text == post(server, QUICK | change).json()["error"]["message"]
    assert "<lora:ink:0.8>" in page["error"].text
    prompt = '"><img id=injected src=x> 100% & more'
    page.generate(prompt=prompt)
    assert page["picture"].get_attribute("alt") == prompt and not page["error"].text
    assert not page.browser.find_elements("id", "injected")


def test_each_model_offers_only_its_own_options(page):
    def offered():
        fields = page["options"].find_elements("tag name", "input")
        return {each.accessible_name for each in fields if each.is_displayed()}

    full = offered()
    page.fill(ink=1, model="plain")
    assert full - offered() == {"LoRA ink", "Start from a picture"} and "Control picture" not in full
    assert "seed 1" in page.generate(**QUICK) and not page["reuse-picture"].is_displayed()


def test_each_controlnet_and_the_ip_adapter_get_their_picture(page, tmp_path):
    """The model is said to have them, and the request is read in place of being sent."""
    page.browser.execute_script("""
        const original = fetch;
        window.fetch = async (path, options) => {
            if (path !== "models") return new Response(null, { status: (window.sent = options.body) && 400 });
            const { models } = await (await original(path, options)).json();
            return Response.json({ models: [{ ...models[0], controlnets: 2, ip_adapter: true }] });
        };
        location.hash = "again";
    """)
    until(page["ip_adapter_image"].is_displayed)
    Image.new("L", (8, 8)).save(path := tmp_path / "edges.png")
    _, _, picture, scale = page["controlnets"].find_elements("tag name", "input")
    assert picture.accessible_name == "Control picture 2" and not scale.is_displayed()
    picture.send_keys(str(path))
    scale.clear()
    scale.send_keys("1.5")
    page.generate(prompt="a", ip_adapter_image=path, ip_adapter_scale=0.6)
    sent = HttpRequest.parse(page.browser.execute_script("return JSON.parse(sent)"))
    assert sent.control_image == [None, path.read_bytes()] and sent.controlnet_conditioning_scale == [1, 1.5]
    assert (sent.ip_adapter_image, sent.ip_adapter_scale) == (path.read_bytes(), 0.6)


def test_a_missing_or_wrong_key_is_asked_for(page, server):
    page.browser.execute_script("sessionStorage.clear()")
    page.browser.refresh()
    until(page["key"].is_displayed)
    assert not page["prompt"].is_displayed() and not page["error"].text
    page.press("wrong", Keys.ENTER)
    assert "key" in until(lambda: page["error"].text)
    page.press(server.headers["Authorization"].removeprefix("Bearer "), Keys.ENTER)
    until(page["prompt"].is_displayed)
    page.browser.refresh()
    until(page["prompt"].is_displayed)


def test_it_fits_a_phone(page):
    phone = {"width": 320, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    page.generate(**QUICK)
    assert page["picture"].rect["width"] > 240
    page["reuse-picture"].click()
    assert page.browser.execute_script("return document.documentElement.scrollWidth") == 320


def test_a_failure_within_the_stream_is_shown(page, server):
    """Last, because the others would wait for the new workers."""
    page.start_a_long_one()
    for worker in descendants(server.process.pid, "service.worker"):
        worker.kill()
    assert page.finish() == "Failed" and "worker" in page["error"].text
    assert not page["picture"].is_displayed()
