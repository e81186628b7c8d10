"""A resume writes files back without destroying what they have gained since the save."""

import os

import chunkpoint
import pytest
from chunkpoint import CheckpointWarning, Files

pytestmark = pytest.mark.filterwarnings("error::chunkpoint.CheckpointWarning")


@pytest.fixture
def logs(tmp_path, run):
    """A folder, as step 1 has it."""
    folder = tmp_path / "logs"
    folder.mkdir()
    (folder / "train.log").write_text("one\ntwo\n")
    run.save(1, {"logs": Files(folder)}).wait()
    return folder


def texts(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_other_contents_are_set_aside_and_an_open_file_stays_the_file(run, logs):
    (logs / "new.log").write_text("new")
    with (logs / "train.log").open("a", buffering=1) as log:
        for words in ("traceback\n", "again\n", "traceback\n"):
            log.write(words)
            with pytest.warns(CheckpointWarning, match=r"train\.log\.set-aside-"):
                run.resume({"logs": Files(logs)})
        log.write("three\n")
    assert texts(logs) == {
        "train.log": "one\ntwo\nthree\n",
        "train.log.set-aside-1": "one\ntwo\ntraceback\n",
        "train.log.set-aside-2": "one\ntwo\nagain\n",
        "new.log": "new",
    }


@pytest.mark.parametrize("text", [None, "", "one\n", "one\ntwo\n"])
def test_a_file_that_has_gained_nothing_leaves_nothing_to_set_aside(run, logs, text):
    (logs / "train.log").unlink()
    if text is not None:
        (logs / "train.log").write_text(text)
    run.resume({"logs": Files(logs)})
    assert texts(logs) == {"train.log": "one\ntwo\n"}


@pytest.mark.parametrize(
    ("text", "after"), [(None, "one\ntwo\n"), ("", "one\ntwo\n"), ("one\ntwo\n3", "one\ntwo\n3")]
)
def test_missing_restores_only_what_is_absent_or_just_opened(run, logs, text, after):
    (logs / "train.log").unlink()
    if text is not None:
        (logs / "train.log").write_text(text)
    run.resume({"logs": Files(logs, restore="missing")})
    assert texts(logs) == {"train.log": after}
    with pytest.raises(chunkpoint.InvalidError, match='"all" or "missing"'):
        Files(logs, restore="newer")


def test_another_name_of_the_file_keeps_its_contents(run, logs, tmp_path):
    (logs / "train.log").write_text("other")
    (logs / "train.log").chmod(0o750)
    os.link(logs / "train.log", tmp_path / "backup")
    with pytest.warns(CheckpointWarning, match="set-aside-1"):
        run.resume({"logs": Files(logs)})
    assert (tmp_path / "backup").read_text() == "other"
    assert texts(logs) == {"train.log": "one\ntwo\n", "train.log.set-aside-1": "other"}
    assert (logs / "train.log").stat().st_mode & 0o777 == 0o750


def test_a_refused_resume_touches_no_file(run, logs):
    (logs / "train.log").write_text("other")
    with pytest.raises(chunkpoint.MismatchError):
        run.resume({"logs": Files(logs), "step": 0})
    assert texts(logs) == {"train.log": "other"}
