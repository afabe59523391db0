import shutil
import socket
import tomllib
import zipfile
from importlib.metadata import version

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

from ait_diffusion.cli.package import command
from ait_diffusion.handlers.torchserve import archive
from ait_diffusion.handlers.torchserve.launch import TorchServe
from ait_diffusion.handlers.triton_server import repository
from ait_diffusion.runtime.bundle.bundle import Bundle
from ait_diffusion.runtime.errors import AitDiffusionError, BundleError, RequestError
from tests.support.commands import ROOT
from tests.support.servers import failed_serve


def test_the_archive_holds_the_bundle_and_the_runtime_but_no_compiler(bundle, tmp_path):
    result = CliRunner().invoke(
        command, ["--bundle", str(bundle.path), "--output", str(tmp_path / "art.mar")]
    )
    assert "--ts-config art.properties" in result.output
    assert {path.name for path in tmp_path.iterdir()} == {
        "art.mar",
        "art.properties",
        "art.log4j2.properties",
        "art.requirements.txt",
    }
    names = set(zipfile.ZipFile(tmp_path / "art.mar").namelist())
    assert {
        "ait_diffusion/runtime/pipeline.py",
        *(f"bundle/{name}" for name in bundle.manifest.files),
    } <= names
    assert not [name for name in names if name.startswith("ait_diffusion/compile")]
    assert archive.check_archive(tmp_path / "art.mar") == "art"
    assert "load_models=art.mar\n" in (tmp_path / "art.properties").read_text()


def test_packaging_again_keeps_the_operators_configuration(bundle, tmp_path):
    config = archive.package(bundle, tmp_path / "sd.mar")
    config.write_text("edited")
    archive.package(bundle, tmp_path / "sd.mar", "other")
    assert config.read_text() == "edited"
    assert archive.check_archive(tmp_path / "sd.mar") == "other"


def test_the_requirements_pin_what_the_archive_needs_and_follow_it(bundle, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = tmp_path / "sd.v2.requirements.txt"
    archive.package(bundle, tmp_path / "sd.v2.mar")
    lines = [line.partition("#")[0] for line in pins.read_text().splitlines()[1:]]
    listed = {each.name: each.specifier for each in map(Requirement, lines)}
    assert listed.keys() == {Requirement(text).name for text in project["dependencies"]} | {
        "torchserve",
        "pyyaml",
    }
    assert all(specifier.contains(version(name), prereleases=True) for name, specifier in listed.items())
    assert set(archive.SERVER_REQUIREMENTS) <= set(project["optional-dependencies"]["serve"])

    rebuilt = Bundle(bundle.path, bundle.manifest.model_copy(update={"versions": {"torch": "2.11.0+cu128"}}))
    archive.package(rebuilt, tmp_path / "sd.v2.mar")
    assert "\ntorch==2.11.0  # the build +cu128\n" in pins.read_text()
    pins.write_text("the operator's own")
    archive.package(bundle, tmp_path / "sd.v2.mar")
    assert pins.read_text() == "the operator's own"


def test_a_damaged_bundle_is_not_packaged(bundle, tmp_path):
    copy = shutil.copytree(bundle.path, tmp_path / "bundle")
    damaged = copy / next(name for name in bundle.manifest.files if name.endswith(".so"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    (tmp_path / "sd.mar").write_text("the previous archive")
    with pytest.raises(BundleError, match=damaged.name):
        archive.package(Bundle.open(copy), tmp_path / "sd.mar")
    assert (tmp_path / "sd.mar").read_text() == "the previous archive"


@pytest.mark.parametrize("name", ["a b", "../up", "a\nenable_model_api=true", 'a"', "-a"])
def test_a_name_cannot_change_a_path_or_a_configuration(bundle, tmp_path, name):
    with pytest.raises(RequestError, match="cannot be a model's name"):
        archive.package(bundle, tmp_path / "sd.mar", name)
    with pytest.raises(RequestError, match="cannot be a model's name"):
        repository.package(bundle, tmp_path, name)
    assert not list(tmp_path.iterdir())


def test_a_triton_repository_gains_models_and_loses_none(bundle, tmp_path):
    repository.package(bundle, tmp_path)
    repository.package(bundle, tmp_path, "art")
    with pytest.raises(RequestError, match="exists"):
        repository.package(bundle, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"sd", "sd_stream", "art", "art_stream"}
    Bundle.open(tmp_path / "sd_stream/1/bundle").check_hashes()


def test_an_incomplete_archive_is_refused_by_the_name_of_the_file(bundle, tmp_path):
    files = archive.model_files(bundle, "sd")
    for missing in ["bundle/manifest.json", archive.HANDLER, f"bundle/{next(iter(bundle.manifest.files))}"]:
        archive.write_archive(
            {name: file for name, file in files.items() if name != missing}, tmp_path / "a.mar"
        )
        with pytest.raises(BundleError, match=f"has no {missing}"):
            TorchServe(tmp_path / "a.mar", port=0)
    (tmp_path / "a.mar").write_bytes((tmp_path / "a.mar").read_bytes()[:-5000])
    with pytest.raises(BundleError, match="not a whole model archive"):
        TorchServe(tmp_path / "a.mar", port=0)


def test_a_port_in_use_is_named(bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(AitDiffusionError, match=f"cannot listen on port {port}"):
            TorchServe(bundle, port=port)


def test_serve_exits_with_one_message_when_a_worker_cannot_start(bundle, tmp_path):
    files = archive.model_files(bundle, "sd")
    del files["ait_diffusion/runtime/options.py"]
    archive.write_archive(files, tmp_path / "sd.mar")
    status, errors = failed_serve(tmp_path, "--mar", tmp_path / "sd.mar")
    assert status == 1
    assert errors.count("error: ") == 1 and "ait_diffusion.runtime.options" in errors
    assert "Traceback" not in errors
