"""Builds a folder with which a GPU node that has no network can build, test and measure this working tree.

It holds the source, this machine's libjpeg-turbo, the wheels that the node lacks, and photographs.
docs/gpu-node.md says what the node needs.
"""

from __future__ import annotations

import argparse
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIMIT_BYTES = 60_000_000
JPEG_HEADERS = {"jconfig.h", "jerror.h", "jmorecfg.h", "jpegint.h", "jpeglib.h"}
# pip takes a wheel only if its platform is named exactly.
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]


def output_of(*command: str | Path, problem: str, source: str = "") -> str:
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, cwd=ROOT)
    except OSError as error:
        raise SystemExit(f"{problem}: {error}") from None
    if done.returncode:
        raise SystemExit(f"{done.stderr}{problem}")
    return done.stdout


def source_files() -> Iterator[tuple[Path, str]]:
    """The working tree as it is, committed or not, without what git ignores."""
    command = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    for name in output_of(*command, problem="the bundle must be built in a git clone").split("\0"):
        if (ROOT / name).is_file():
            yield ROOT / name, f"source/{name}"


def libjpeg_files() -> Iterator[tuple[Path, str]]:
    """The headers and the shared library that the compiler finds here."""
    problem = "the bundle needs a C++ compiler and libjpeg-turbo's headers: run scripts/system-packages.sh"
    program = "#include <cstdio>\n#include <jpeglib.h>\n#include <jerror.h>\n"
    included = output_of("c++", "-M", "-x", "c++", "-", source=program, problem=problem)
    for header in map(Path, set(shlex.split(included.replace("\\\n", " ")))):
        if header.name in JPEG_HEADERS or header.name.startswith("jconfig-"):  # Fedora's jconfig-64.h.
            yield header, f"libjpeg/include/{header.name}"
    library = Path(output_of("c++", "-print-file-name=libjpeg.so", problem=problem).strip())
    if not library.is_absolute():
        raise SystemExit(problem)
    for name in library.parent.glob("libjpeg.so*"):
        if name.samefile(library):
            yield name, f"libjpeg/lib/{name.name}"


def copy_photographs(folder: Path, destination: Path) -> None:
    files = [file for file in folder.glob("*/*") if file.is_file()]
    if not files:
        raise SystemExit(f"{folder} holds no class folders with images")
    check_size(sum(file.stat().st_size for file in files))  # Before a whole dataset is copied.
    for file in files:
        (destination / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination / file.relative_to(folder))


def download_wheels(destination: Path, python_version: str, packages: list[str]) -> None:
    output_of(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
        *(f"--platform={each}_{platform.machine()}" for each in PLATFORMS),
        *(f"--python-version={python_version}", f"--dest={destination}"),
        *("--requirement=benchmarks/peers/requirements-gpu.txt", "pyzmq>=26.0", *packages),
        problem="pip could not download the wheels",
    )


def check_size(size_bytes: int) -> None:
    if size_bytes >= LIMIT_BYTES:
        raise SystemExit(
            f"the bundle would take {size_bytes / 1e6:.1f} MB or more, and must stay under "
            f"{LIMIT_BYTES / 1e6:g} MB: name a smaller folder of photographs"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="JPEG files, one class a subfolder")
    parser.add_argument("--output", type=Path, default=ROOT / "dist/gpu-bundle")
    parser.add_argument("--python-version", default="3.12", help="the node's")
    parser.add_argument(
        "--add", action="append", default=[], metavar="PACKAGE", help="another wheel that the node lacks"
    )
    options = parser.parse_args()
    output = options.output.resolve()
    if output.exists() and not (output / "files.tar.gz").exists():
        parser.error(f"{output} exists and is not a bundle, so it will not be replaced")

    with tempfile.TemporaryDirectory() as temporary:
        bundle = Path(temporary, "bundle")
        copy_photographs(options.photographs, bundle / "photographs")
        shutil.copyfile(ROOT / "scripts/run_gpu_bundle.py", bundle / "run.py")
        with tarfile.open(bundle / "files.tar.gz", "w:gz", dereference=True) as archive:
            for file, name in [*source_files(), *libjpeg_files()]:
                archive.add(file, name)
        version = output_of("git", "describe", "--always", "--dirty", problem="git cannot name the commit")
        (bundle / "commit.txt").write_text(version)
        download_wheels(bundle / "wheels", options.python_version, options.add)
        size_bytes = sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file())
        check_size(size_bytes)
        if output.exists():
            shutil.rmtree(output)
        shutil.copytree(bundle, output)
    print(f"{output} takes {size_bytes / 1e6:.1f} MB. On the node, run: python3 {output.name}/run.py")


if __name__ == "__main__":
    main()
