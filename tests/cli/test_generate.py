"""The workflows through `generate`, `package` and the request service, on compiled modules."""

import base64
import io
import json
import zipfile
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from safetensors.torch import save_file

from ait_diffusion import Pipeline
from ait_diffusion.cli import main
from ait_diffusion.cli.output_files import save
from ait_diffusion.cli.request_files import read_prompts
from ait_diffusion.handlers.protocol import HttpRequest
from ait_diffusion.handlers.service.service import Service
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import RequestError
from ait_diffusion.runtime.parameters import KEY
from tests.support.commands import python
from tests.support.reference import distance
from tests.support.workflows import CLOSE, LONG, encoded, mask, photo, save_kohya

SIZE = (64, 72)
OPTIONS = dict(seed=7, num_inference_steps=4, width=64, height=72)


@pytest.fixture
def run(tmp_path, monkeypatch, narrow_bundle):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIT_DIFFUSION_BUNDLE", str(narrow_bundle))
    return lambda *args: CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


@pytest.fixture
def generate(run):
    return lambda *args: run("generate", "--seed", 7, "--steps", 4, "--width", 64, "--height", 72, *args)


def test_a_file_of_prompts_generates_each_line_in_order(generate, narrow_bundle):
    lines = ["\ufeffa cat ", "", LONG, '{"prompt": "żółw", "num_inference_steps": 2, "seed": 3}', "{a dog}"]
    Path("work.txt").write_bytes("\r\n".join(lines).encode())
    done = generate("--prompts", "work.txt", "-o", "out/p.png")
    assert done.stdout.split() == [f"out/p-{number}.png" for number in range(1, 5)]
    drawn = [("a cat", 7, 4), (LONG.strip(), 8, 4), ("żółw", 3, 2), ("{a dog}", 10, 4)]
    with Pipeline.load(narrow_bundle) as pipe:
        for path, (prompt, seed, steps) in zip(done.stdout.split(), drawn, strict=True):
            expected = pipe(prompt, **OPTIONS | dict(seed=seed, num_inference_steps=steps)).images[0]
            assert distance(Image.open(path), expected) < CLOSE
            assert json.loads(Image.open(path).info[KEY])["options"]["prompt"] == prompt
    assert "out/p-1.png exists" in generate("--prompts", "work.txt", "-o", "out/p.png").stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a cat\n" + b"a " * 451, "work.txt, line 2: the prompt has 451 tokens"),
        (b'a cat\n\n{"prompt": "a", "steps": 2}', "work.txt, line 3: steps: unknown option"),
        (b'{"prompt": "a"', "line 1 is not valid JSON"),
        ("a cat".encode("utf-16"), "not UTF-8"),
        ("a cat".encode("utf-16-le"), "not UTF-8"),
        (b"\n \n", "has no prompts"),
        (b"[]", "has no prompts"),
        (b'[\n  "a cat",\n  "a dog",\n]', "work.txt is not valid JSON"),
        (b"['a cat', 'a dog']", "work.txt is not valid JSON"),
        (b'["a cat", 3]', "item 2 is neither a prompt"),
        (b'a cat\n["a dog", "a hen"]', "line 2 is neither a prompt"),
        (b'{\n  "prompts": ["a cat"]\n}', "prompts: unknown option"),
        (b'```json\n{"prompt": "a cat"}\n```', "line 1 is not valid JSON"),
    ],
    ids=range(13),
)
def test_a_bad_line_is_named_before_anything_is_generated(generate, tmp_path, content, message):
    Path("work.txt").write_bytes(content)
    done = generate("--prompts", "work.txt")
    assert done.exit_code == 1 and message in done.stderr and not list(tmp_path.glob("*.png"))


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_and_a_prompt_in_brackets_is_not_one(tmp_path, indent):
    (path := tmp_path / "work.json").write_text(
        json.dumps(["a cat", {"prompt": "a dog", "seed": 1}], indent=indent)
    )
    assert list(read_prompts(path).values()) == [{"prompt": "a cat"}, {"prompt": "a dog", "seed": 1}]
    path.write_text('// exported\n{"prompt": "a cat"}')
    with pytest.raises(RequestError, match="line 1 is not valid JSON"):
        read_prompts(path)
    (path := path.with_suffix(".txt")).write_text("[cat:dog:0.5] in a hat\n[blurry]\n{red|blue}")
    assert [each["prompt"] for each in read_prompts(path).values()] == path.read_text().split("\n")
    with pytest.raises(RequestError, match="a table"):
        read_prompts(path.rename(path.with_suffix(".csv")))


def test_a_disk_that_fills_keeps_the_old_image_and_leaves_no_part_of_the_new(tmp_path):
    (tmp_path / "old.png").write_text("mine")
    code = """
        import resource, sys
        from pathlib import Path
        from PIL import Image
        from ait_diffusion.cli.output_files import save
        from ait_diffusion.runtime.errors import AitDiffusionError

        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        for name in ("old.png", "new.png"):
            try:
                save(Image.effect_noise((64, 64), 50), Path(sys.argv[1], name), overwrite=True)
            except AitDiffusionError as error:
                print(error.what)
    """
    assert python(code, tmp_path).count("cannot write") == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.png": "mine"}


def test_overwriting_keeps_a_link_and_the_permissions(tmp_path):
    (tmp_path / "real.png").touch(0o600)
    (tmp_path / "link.png").symlink_to("real.png")
    save(photo(), tmp_path / "link.png", overwrite=True)
    assert (tmp_path / "link.png").is_symlink() and (tmp_path / "real.png").stat().st_mode & 0o777 == 0o600
    assert distance(Image.open(tmp_path / "real.png"), photo()) == 0


def test_a_png_holds_what_generates_it_again(run, generate, sd15, tmp_path):
    photo(0, SIZE).save("photo.png"), mask(SIZE).save("mask.png")
    save_kohya(lora := sd15.lora(0), "my style.safetensors")
    files = ["--image", "photo.png", "--mask-image", "mask.png", "--lora", "my style.safetensors:0.5"]
    generate("a cat", *files, "--strength", 0.8, "--clip-skip", 1, "--scheduler", "euler-a", "--images", 2)
    options = OPTIONS | dict(seed=8, strength=0.8, clip_skip=1, scheduler="euler-a")
    expected = sd15.expected(
        reference=sd15.merged((lora, 0.5)), image=photo(0, SIZE), mask_image=mask(SIZE), **options
    )
    assert distance(Image.open("image-1.png"), expected[0]) < 0.5
    assert str(tmp_path.parent) not in Image.open("image-1.png").info[KEY]

    assert (
        run("generate", "--like", "image-1.png", *files[:5], "my style.safetensors").stdout == "image-2.png\n"
    )
    assert distance(Image.open("image-2.png"), Image.open("image-1.png")) < CLOSE
    assert "give it again with --image" in run("generate", "--like", "image-1.png").stderr
    assert "no LoRA named my_style" in run("generate", "--like", "image-1.png", *files[:4]).stderr
    assert "holds no parameters" in run("generate", "--like", "photo.png").stderr


def test_weights_and_custom_steps_are_recorded_and_an_older_pngs_brackets_stay_text(run, generate):
    generate("a (cat:1.5)", "--scheduler", "euler", "--sigmas", "14.6, 3, .5, 0")
    generate(r"a \(cat:1.5)", "--scheduler", "euler", "--sigmas", "14.6,3,0.5,0")
    weighted, text = Image.open("image.png"), Image.open("image-1.png")
    stored = json.loads(weighted.info[KEY])
    assert stored["options"]["sigmas"] == [14.6, 3, 0.5, 0] and stored.pop("has_weights")
    (older := PngInfo()).add_text(KEY, json.dumps(stored))
    weighted.save("older.png", pnginfo=older)
    for name, expected in (("image.png", weighted), ("older.png", text)):
        assert distance(Image.open(run("generate", "--like", name).stdout.strip()), expected) == 0
    assert distance(weighted, text) > CLOSE
    assert "is not a number" in generate("a", "--timesteps", "999 500").stderr


def test_a_png_remembers_its_textual_inversion(run, generate):
    save_file({"emb_params": torch.eye(32)[:2]}, "toy.safetensors")
    generate("a Teddy", "--textual-inversion", "teddy=toy.safetensors")
    assert "drawn with the word 'teddy'" in run("generate", "--like", "image.png").stderr
    done = run("generate", "--like", "image.png", "--textual-inversion", "teddy=toy.safetensors")
    assert (
        "warning" not in done.stderr and distance(Image.open("image-1.png"), Image.open("image.png")) < CLOSE
    )


def test_a_name_that_is_taken_during_the_run_is_not_overwritten(tmp_path):
    (tmp_path / "a.png").write_text("mine")
    assert save(photo(), tmp_path / "a.png", overwrite=False) == tmp_path / "a-1.png"
    assert (tmp_path / "a.png").read_text() == "mine"


def test_a_packaged_model_serves_images_and_its_named_loras(run, sd15, tmp_path):
    save_kohya(lora := sd15.lora(0), "a.safetensors", alpha=1.5)
    Path("bad.safetensors").write_text("no")
    assert "damaged" in run("package", "--output", "sd.mar", "--lora", "style=bad.safetensors").stderr
    assert run("package", "--output", "sd.mar", "--lora", "../x=a.safetensors").exit_code == 2
    assert not Path("sd.mar").exists()
    assert run("package", "--output", "sd.mar", "--lora", "style=a.safetensors").exit_code == 0
    with zipfile.ZipFile("sd.mar") as archive:
        archive.extractall("unpacked")
    Bundle.open("unpacked/bundle").check_hashes()

    pictures = dict(image=photo(0, SIZE), mask_image=mask(SIZE))
    sent = {name: base64.b64encode(encoded(picture)).decode() for name, picture in pictures.items()}
    cases = [
        (dict(loras={"style": 1}), sd15.expected(reference=sd15.merged((lora, 0.5)), **OPTIONS)),
        ({}, sd15.expected(**OPTIONS)),
        (sent, sd15.expected(**OPTIONS | pictures)),
    ]
    service = Service.open("unpacked/bundle", None, lambda *_: None)
    try:
        requests = [values for values, _ in cases] + [dict(loras={"a.safetensors": 1})]
        *tickets, refused = [
            service.submit(HttpRequest.parse(OPTIONS | {"prompt": "a cat"} | r)) for r in requests
        ]
        for ticket, (_, expected) in zip(tickets, cases, strict=True):
            image = Image.open(io.BytesIO(ticket.result().images[0]))
            assert distance(image, expected[0]) < 0.5 and KEY in image.info
        with pytest.raises(RequestError, match="choose among style"):
            refused.result()
    finally:
        service.close()
