import stat

import pytest

from flax_inception.errors import UserError
from flax_inception.weights.atomic import replacing


def test_a_failure_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_new_file_appears_whole_with_the_usual_permissions(tmp_path):
    path, usual = tmp_path / "new" / "out.png", tmp_path / "usual"
    usual.touch()
    with replacing(str(path)) as draft:
        draft.write_text("new")
        draft.chmod(0o600)  # as writers that go through a temporary file leave it
        assert draft.suffix == ".png" and not path.exists()
    assert path.read_text() == "new"
    assert path.stat().st_mode == usual.stat().st_mode


def test_a_link_stays_a_link_and_a_private_file_stays_private(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with replacing(link) as draft:
        draft.write_text("new")
    assert link.is_symlink() and target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(UserError, match="is a folder"), replacing(tmp_path):
        pass


def test_a_place_that_cannot_be_written_is_named_by_the_users_path(tmp_path):
    (tmp_path / "file").touch()
    refusal = pytest.raises(UserError, match=r"Cannot write .*model\.onnx: .*not a writable folder")
    with refusal, replacing(tmp_path / "file" / "model.onnx"):
        pass


def test_only_a_recognised_or_empty_file_is_replaced(tmp_path):
    def ours(path):
        return int(path.read_text()) > 0  # raises for what it cannot parse

    path = tmp_path / "out"
    for earlier in ("", "1"):
        path.write_text(earlier)
        with replacing(path, ours) as draft:
            draft.write_text("2")
        assert path.read_text() == "2"
    for earlier in ("0", "a photo"):
        path.write_text(earlier)
        with pytest.raises(UserError, match="Will not overwrite"), replacing(path, ours):
            pytest.fail("the work has begun")
        assert path.read_text() == earlier


def test_a_file_that_comes_during_the_work_is_kept(tmp_path):
    path = tmp_path / "out"
    with pytest.raises(UserError, match="Will not overwrite"), replacing(path, lambda _: False):
        path.write_text("mine")
    assert path.read_text() == "mine"
