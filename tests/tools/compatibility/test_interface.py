"""A program written against a release keeps working: no recorded fact may stop being true."""

import re

import interface
import pytest

pytestmark = pytest.mark.unsanitized


def broken(recorded, today):
    """A struct may have grown, but only past the end that callers know."""
    ends = {}
    for fact in recorded:
        if grown := re.fullmatch(r"C struct (\w+) had (\d+) bytes", fact):
            ends[grown[1]] = max(ends.get(grown[1], 0), int(grown[2]))
    lost = [fact for fact in recorded - today if not re.fullmatch(r"C struct \w+ had .*", fact)]
    added = filter(
        None, (re.match(r"C field (\w+)\.\w+ at (\d+)", fact) for fact in today - recorded)
    )
    return sorted(lost + [each.string for each in added if int(each[2]) < ends.get(each[1], 0)])


@pytest.fixture(scope="module")
def today(cli_path):
    return interface.facts(cli_path)


def test_nothing_that_was_promised_has_changed(today):
    assert broken(interface.recorded(), today) == []


def test_every_addition_is_recorded(today):
    assert interface.promised(today) - interface.recorded() == set(), (
        "add them: see tests/tools/compatibility/interface.py"
    )


def test_a_struct_may_grow_only_past_its_padding():
    before = {"C field s.a at 0: int32_t", "C struct s had 8 bytes"}
    in_padding, past_it = "C field s.b at 4: int32_t", "C field s.b at 8: int64_t"
    assert broken(before, {"C field s.a at 0: int32_t", past_it, "C struct s had 16 bytes"}) == []
    assert broken(before, {*before, in_padding}) == [in_padding]
    assert "C field s.a at 0: int32_t" in broken(before, {"C field s.a at 0: int64_t"})


def test_only_what_is_shown_is_promised(today):
    assert any("ckpt_store_open" in fact for fact in today)
    assert not any("ckpt_draft" in fact for fact in today)
    shown = {"chunkpoint", "open", "keep", "ls", "--json"}
    for fact in ("Python chunkpoint.open takes keep by name = None", "Command ls --json"):
        assert interface.is_promised(fact, shown)
    assert interface.is_promised("Python chunkpoint.Unnamed.keep", shown)
    for fact in ("Python chunkpoint.open takes x at 2", "Python chunkpoint.x", "Command ls --x"):
        assert not interface.is_promised(fact, shown)
