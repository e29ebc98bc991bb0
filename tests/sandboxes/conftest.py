import pytest

from tests.sandboxes.helpers import write


@pytest.fixture
def tree(tmp_path):
    return write(tmp_path / "tree", {"pkg/a.py": "needle = 1\n", "README": "hello\n"})
