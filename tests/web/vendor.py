"""Refreshes web/vendor with the newest release of each library. Needs npm."""

import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path, PurePath

VENDOR = Path(__file__).parents[2] / "web" / "vendor"
LANGUAGES = "bash c css diff docker go html ini java js json make py rs sql toml ts yaml"
LIBRARIES = {
    "marked": ("marked", ["lib/marked.esm.js"]),
    "dompurify": ("dompurify", ["dist/purify.min.js"]),
    "@speed-highlight/core": (
        "speed-highlight",
        ["dist/tokenize.js", *(f"dist/languages/{name}.js" for name in LANGUAGES.split())],
    ),
}


def fetch_package(package, files, directory, temporary_directory):
    packed = subprocess.check_output(["npm", "pack", "--silent", package], cwd=temporary_directory, text=True).strip()
    directory.mkdir(parents=True)
    with tarfile.open(temporary_directory / packed) as archive:
        for file in [*files, "LICENSE"]:
            (directory / PurePath(file).name).write_bytes(archive.extractfile(f"package/{file}").read())
        metadata = json.load(archive.extractfile("package/package.json"))
    return {"version": metadata["version"], "license": metadata["license"], "folder": directory.name}


def main():
    with tempfile.TemporaryDirectory() as temporary:
        temporary_directory = Path(temporary)
        staging_directory = temporary_directory / "vendor"  # a failed download must leave web/vendor intact
        versions = {
            name: fetch_package(name, files, staging_directory / directory, temporary_directory)
            for name, (directory, files) in LIBRARIES.items()
        }
        (staging_directory / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")
        shutil.rmtree(VENDOR, ignore_errors=True)
        shutil.copytree(staging_directory, VENDOR)
    for name, metadata in versions.items():
        print(name, metadata["version"])


if __name__ == "__main__":
    main()
