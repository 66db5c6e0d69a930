import stat

import pytest

from feedline.protocol.errors import AuthenticationError
from feedline.protocol.keys import Key, default_key_file, find_key, write_new_key


@pytest.fixture(autouse=True)
def _empty_config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def test_a_new_key_is_private_and_never_replaces_one():
    path = default_key_file()
    write_new_key(path)
    key = find_key()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(FileExistsError):
        write_new_key(path)
    assert find_key() == key
    assert list(path.parent.iterdir()) == [path]


def test_the_argument_comes_before_the_variables_and_they_before_the_config_folder(tmp_path, monkeypatch):
    for path in (default_key_file(), tmp_path / "named", tmp_path / "argument"):
        write_new_key(path)
    assert find_key().origin == str(default_key_file())
    monkeypatch.setenv("FEEDLINE_KEY_FILE", str(tmp_path / "named"))
    assert find_key().origin == str(tmp_path / "named")
    monkeypatch.setenv("FEEDLINE_KEY", Key.generate().text())
    assert find_key().origin == "FEEDLINE_KEY"
    assert find_key(tmp_path / "argument").origin == str(tmp_path / "argument")


@pytest.mark.parametrize("form", ["{}", "{}\r\n", "\ufeff{}\n", "  {}\n\n"])
def test_a_key_survives_an_editor(tmp_path, form):
    key = Key.generate()
    (tmp_path / "key").write_bytes(form.format(key.text()).encode())
    assert find_key(tmp_path / "key").secret == key.secret


def test_neither_a_key_nor_a_damaged_one_is_ever_shown(tmp_path):
    key = Key.generate()
    assert repr(key) == repr(Key.generate())
    (tmp_path / "key").write_text(key.text()[:-1])
    with pytest.raises(AuthenticationError, match="does not hold a Feedline key") as raised:
        find_key(tmp_path / "key")
    assert key.secret.hex()[:16] not in str(raised.value)
