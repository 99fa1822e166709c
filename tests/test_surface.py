"""Today's surface includes the released one. Never edit the released one to make this pass."""

import pytest

from tests.support.pins import REQUIRED, breaks, load
from tests.support.surface import surface

RELEASED = load("surface-v1.json")


@pytest.mark.parametrize("section", RELEASED)
def test_what_was_released_is_still_there(section):
    found = breaks(RELEASED[section], surface(section))
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"f(b)": ["default 1"], "g": [], "g(a)": [REQUIRED]}, []),
        ({"f(a)": None}, ["f(a) is gone"]),
        ({"f(a)": ["default 2"]}, ["f(a) was ['default 1'], and is now ['default 2']"]),
        ({"f(b)": [REQUIRED]}, ["f(b) is now required"]),
    ],
)
def test_only_a_break_is_named(change, found):
    released = {"f": [], "f(a)": ["default 1"]}
    today = {path: facts for path, facts in (released | change).items() if facts is not None}
    assert breaks(released, today) == found
