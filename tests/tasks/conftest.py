from tests.curation.conftest import warnings_logged  # noqa: F401
