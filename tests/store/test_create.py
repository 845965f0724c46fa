"""Making a file in a new folder, which the host may still remember as missing."""

import pytest

from prepkit.store import network


def test_a_file_is_made_once_the_host_sees_its_new_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "RETRY_SECONDS", 0)
    failures = [FileNotFoundError()] * 3

    def make(path):
        if failures:
            raise failures.pop()
        path.touch()

    network.create(tmp_path / "done" / "mark", make)
    assert (tmp_path / "done" / "mark").is_file()


def test_a_folder_that_never_shows_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "REMEMBERED_SECONDS", -1)
    with pytest.raises(FileNotFoundError):
        network.create(tmp_path / "done" / "mark", lambda path: (path / "absent").touch())
