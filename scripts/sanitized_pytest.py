"""Runs pytest on a build of the native module that has AddressSanitizer and UBSan in it.

Usage: sanitized_pytest.py BUILD_FOLDER [pytest's arguments]
"""

import importlib.util
import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

NATIVE_MODULE = "feedline.transforms.backends.native._engine"


class SanitizedFinder:
    def __init__(self, library: Path) -> None:
        self._library = library

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._library) if name == NATIVE_MODULE else None


def restart_with_the_runtime() -> None:
    # The C++ library too, or the sanitizer cannot follow an exception.
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python never frees everything.
        "PYTHONMALLOC": "malloc",  # So that reading past a bytes object is seen.
    }
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | environment)


def main() -> int:
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        restart_with_the_runtime()
    del os.environ["LD_PRELOAD"]  # Processes that tests start load the ordinary build.
    [library] = Path(sys.argv[1]).resolve().rglob("_engine*.so")
    sys.meta_path.insert(0, SanitizedFinder(library))
    if Path(importlib.import_module(NATIVE_MODULE).__file__ or "") != library:
        sys.exit("the sanitized module was not the one imported")

    import pytest

    # GCC's sanitizer does not lock its allocator around a fork. If another thread holds that lock at that
    # moment, the child waits for it for ever. The tests that fork are left to the ordinary run.
    os.fork = lambda: pytest.skip("a fork can deadlock under AddressSanitizer")

    # Not by descriptor, which would swallow the sanitizer's report.
    return pytest.main(["--capture=sys", *sys.argv[2:]])


if __name__ == "__main__":
    sys.exit(main())
