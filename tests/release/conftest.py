import shutil

import pytest

from tests.release.helpers import STORED, build_repository


@pytest.fixture
def folder(tmp_path):
    """A user's folder, as the release left it."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    build_repository(tmp_path)
    return tmp_path
