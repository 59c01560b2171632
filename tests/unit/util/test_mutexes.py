import pytest

from envbuild.util.mutexes import shared_mutex


def test_only_the_last_to_leave_shared_work_tidies_up():
    tidied = []
    with shared_mutex("work", lambda: tidied.append("outer")):
        with pytest.raises(KeyboardInterrupt), shared_mutex("work", lambda: tidied.append("inner")):
            raise KeyboardInterrupt
        assert tidied == []
    assert tidied == ["outer"]
