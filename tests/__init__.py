import pytest

pytest.register_assert_rewrite("tools.testbed.leaks")
