import pytest

from envbuild.util import home


def test_only_the_last_to_leave_shared_work_tidies_up():
    tidied = []
    with home.shared("work", lambda: tidied.append("outer")):
        with pytest.raises(KeyboardInterrupt), home.shared("work", lambda: tidied.append("inner")):
            raise KeyboardInterrupt
        assert tidied == []
    assert tidied == ["outer"]
