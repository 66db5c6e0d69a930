import importlib
import sys
import textwrap

import pytest


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """Writes a module named `user_...`, and any files beside it, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, source, beside=None):
        for path, text in {f"{name.replace('.', '/')}.py": source, **(beside or {})}.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]
