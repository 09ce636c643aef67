"""Keeps the mark `ranks` true, since `make quick` relies on it."""

current_test = None  # conftest.py sets it before each test. Outside pytest there is none.


def require_ranks():
    assert current_test is None or current_test.get_closest_marker("ranks"), (
        "This test starts other processes, so mark it with @pytest.mark.ranks."
    )
