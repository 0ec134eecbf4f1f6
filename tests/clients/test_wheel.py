"""The wheel contains the whole product, and serves without the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests import servers
from tests.diffusion import task
from tests.servers import ROOT


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments, "--no-deps"], check=True)


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    """The wheel's install directory. The wheel is built from a copy, because a build reuses stale build files."""
    source, wheels, install_directory = map(tmp_path_factory.mktemp, ["source", "wheels", "site"])
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for name in ("server", "web"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    run_pip("wheel", "--wheel-dir", wheels, source)
    run_pip("install", "--no-compile", "--target", install_directory, *wheels.iterdir())
    return install_directory


def test_every_module_and_page_file_is_installed(install_directory):
    assert list_files(install_directory / "tokenweir") == list_files(ROOT / "server") | {
        "web" / path for path in list_files(ROOT / "web")
    }


def test_the_installed_command_converts_a_model_and_serves(install_directory, tmp_path):
    # The checkout is importable as tokenweir too, so mark the installed copy to tell which of them runs.
    with (install_directory / "tokenweir" / "__init__.py").open("a") as module:
        module.write("import os\nos.write(2, b'[installed in %d]\\n' % os.getpid())\n")
    with (install_directory / "tokenweir" / "web" / "index.html").open("a") as page:
        page.write("<!-- installed -->")

    env = {"PYTHONPATH": str(install_directory), "TOKENWEIR_CACHE": str(tmp_path)}
    program = [install_directory / "bin" / "tokenweir"]
    with servers.start_server(
        "--kernels", "stock", model=task.SHIFTED, env=env, program=program, cwd=tmp_path
    ) as server:
        assert server.post("/generate", {"prompt": "31415"}).json()["text"] == "51413"
        assert server.get("/").body.endswith(b"<!-- installed -->")
        for path in list_files(ROOT / "web"):
            assert server.get(f"/{path}").body == (install_directory / "tokenweir" / "web" / path).read_bytes()
        for process in [server.process, server.find_children("engine")[0], server.find_children("tokenizer")[0]]:
            assert f"[installed in {process.pid}]" in server.read_log()
