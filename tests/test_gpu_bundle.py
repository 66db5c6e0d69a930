"""The scripts that build and run the offline bundle. A whole run needs a package index, and is left out."""

import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from cluster import eventually, is_gone

sys.path.append(str(Path(__file__).parent.parent / "scripts"))

import build_gpu_bundle
from run_gpu_bundle import Stage, count_tests, run_stages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the bundle needs Linux")


@pytest.fixture
def work(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path


def python(source):
    return [sys.executable, "-c", source]


def test_a_stage_that_fails_or_hangs_is_ended_and_later_stages_run(work):
    stages = [
        Stage("hangs", 0.04, [["sh", "-c", "sleep 600 & echo $! > child; wait"]]),
        Stage("fails", 1, [python("raise SystemExit('the cause')"), python("print('unreachable')")]),
        Stage("passes", 1, [python("pass")]),
    ]

    lines, failed = run_stages(stages, work, work, limit_s=100)

    assert failed == ["hangs", "fails"]
    assert "out of time" in lines[0] and "exit status 1" in lines[1] and "passed" in lines[2]
    assert (work / "fails.log").read_text().splitlines()[-1] == "the cause"
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((work / "source/child").read_text()))
        eventually(lambda: is_gone(child))


@pytest.mark.parametrize(
    ("last", "said"), [("pytest.skip()", "all 2 tests were skipped"), ("pass", "1 passed, 1 skipped")]
)
def test_the_tests_fail_if_they_all_skip(work, last, said):
    (work / "source/test_it.py").write_text(
        f"import pytest\ndef test_a(): pytest.skip()\ndef test_b(): {last}"
    )
    report = work / "tests.xml"
    command = [
        "env",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1",
        sys.executable,
        "-m",
        "pytest",
        f"--junitxml={report}",
    ]

    (line,), failed = run_stages([Stage("tests", 1, [command], lambda: count_tests(report))], work, work, 100)

    assert said in line
    assert bool(failed) == (last != "pass")


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds a bundle of one small photograph, with one file of the given size in place of the wheels."""
    if not (build_gpu_bundle.ROOT / ".git").exists():
        pytest.skip("the bundle is built from a git clone")
    (tmp_path / "photographs/class").mkdir(parents=True)
    (tmp_path / "photographs/class/0.jpg").write_bytes(b"0")

    def build(wheel_bytes=1):
        def download(destination, *_):
            destination.mkdir()
            with (destination / "some.whl").open("wb") as wheel:
                wheel.truncate(wheel_bytes)

        monkeypatch.setattr(build_gpu_bundle, "download_wheels", download)
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "photographs"), f"--output={tmp_path}/bundle"])
        build_gpu_bundle.main()

    return build


def test_a_bundle_has_the_source_and_libjpeg_and_nothing_that_git_ignores(build, tmp_path):
    build()
    with tarfile.open(tmp_path / "bundle/files.tar.gz") as archive:
        names = set(archive.getnames())
    assert {"source/CMakeLists.txt", "libjpeg/include/jconfig.h", "libjpeg/lib/libjpeg.so"} <= names
    assert not [name for name in names if "__pycache__" in name or name.startswith("source/.venv")]
    assert (tmp_path / "bundle/photographs/class/0.jpg").read_bytes() == b"0"


def test_a_bundle_that_is_too_large_is_not_made(build, tmp_path):
    with pytest.raises(SystemExit, match="must stay under 60 MB"):
        build(wheel_bytes=59_900_000)
    assert not (tmp_path / "bundle").exists()


def test_a_folder_that_is_not_a_bundle_is_not_replaced(build, tmp_path, capsys):
    (tmp_path / "bundle/mine").mkdir(parents=True)
    with pytest.raises(SystemExit):
        build()
    assert "is not a bundle" in capsys.readouterr().err
    assert (tmp_path / "bundle/mine").exists()
