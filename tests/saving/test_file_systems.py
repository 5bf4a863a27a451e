"""Saving under a umask, and on mounts that refuse modes, locks or renaming."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from samples import QUIET, assert_same, blobs, sentences, text_model, tokenizer

import natpn_head as natpn

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="these are POSIX's modes and locks"),
    pytest.mark.filterwarnings("ignore:Only"),
]
(X, Y), (TEXTS, LABELS) = blobs(90), sentences(30)


@pytest.fixture(scope="module")
def model():
    return natpn.attach(text_model(), processor=tokenizer()).fit(TEXTS, LABELS, **QUIET)


@pytest.fixture(scope="module")
def heads():
    return [natpn.NatPNHead().fit(X + shift, Y + shift, **QUIET) for shift in (0, 3)]


@pytest.fixture(scope="module")
def report(heads):
    return heads[0].evaluate(X + 0.1, Y, **QUIET)


@pytest.fixture(autouse=True)
def _usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode(path):
    return path.stat().st_mode & 0o777


def refusing(function, number):
    return mock.patch(function, side_effect=OSError(number, os.strerror(number)))


@pytest.mark.parametrize(("umask", "folder"), [(0o077, 0o777), (0o022, 0o700), (0o002, 0o755)])
def test_saved_files_follow_the_umask(umask, folder, model, tmp_path):
    tmp_path.chmod(folder)
    os.umask(umask)
    model.save_pretrained(tmp_path)
    modes = {(path.is_dir(), mode(path)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.parametrize("own", [0o600, 0o664, 0o440])
def test_a_replaced_file_keeps_its_mode(own, heads, report, tmp_path):
    heads[0].save_pretrained(tmp_path)
    (tmp_path / "report.html").touch()
    for path in tmp_path.iterdir():
        path.chmod(own)
    heads[1].save_pretrained(tmp_path)
    report.save_html(tmp_path / "report.html")
    assert [mode(path) for path in tmp_path.iterdir()] == [own] * 5
    assert natpn.load(tmp_path).classes == [3, 4, 5]


def test_a_mount_without_modes_takes_a_head_with_a_tokenizer(model, tmp_path):
    with refusing("os.chmod", errno.EPERM):
        for _ in range(2):
            model.save_pretrained(tmp_path)
    assert_same(natpn.load(tmp_path).predict(TEXTS), model.predict(TEXTS), 0)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_writers_take_turns_on_a_mount_without_locks(number, heads, tmp_path):
    with refusing("fcntl.flock", number), ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda head: head.save_pretrained(tmp_path), heads * 4))
    loaded = natpn.load(tmp_path)
    assert_same(loaded.predict(X), heads[loaded.classes[0] > 0].predict(X), 0)
    assert len(list(tmp_path.iterdir())) == 4


def test_a_file_that_is_a_mount_is_written_over(report, tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    with refusing("pathlib.Path.replace", errno.EBUSY):
        report.save_html(path)
    assert "</html>" in path.read_text("utf-8")
    assert list(tmp_path.iterdir()) == [path]


def test_work_is_kept_beside_a_file_that_another_program_holds(report, tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    path.chmod(0o600)
    with (
        refusing("pathlib.Path.replace", errno.EACCES),
        refusing("os.rename", errno.EACCES),
        pytest.raises(PermissionError, match="the new file is") as raised,
    ):
        report.save_html(path)
    (kept,) = set(tmp_path.iterdir()) - {path}
    assert kept.name in str(raised.value)
    assert (kept.suffix, mode(kept), path.read_text()) == (".html", 0o600, "old")
    assert "</html>" in kept.read_text("utf-8")
