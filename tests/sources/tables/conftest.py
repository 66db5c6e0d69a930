import pytest


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a block of each row group, and of every few lines or records."""
    for module in ("storage.blocks", "tables.arrow_rows"):
        monkeypatch.setattr(f"feedline.sources.{module}.BLOCK_BYTES", 1)
    monkeypatch.setattr("feedline.sources.storage.byte_source._BLOCK_ROWS", 10)
