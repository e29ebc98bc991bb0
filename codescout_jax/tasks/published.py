"""What the published repair sets leave unsaid in their rows: images, and files to hold back.

The sets are SWE-bench, SWE-Gym, SWE-rebench and SWE-smith.
"""

import re
from collections.abc import Mapping
from typing import Any

from codescout_jax.tasks.task import Task

_SWE_BENCH = {
    *("astropy/astropy", "django/django", "marshmallow-code/marshmallow", "matplotlib/matplotlib"),
    *("mwaskom/seaborn", "pallets/flask", "psf/requests", "pvlib/pvlib-python", "pydata/xarray"),
    *("pydicom/pydicom", "pylint-dev/astroid", "pylint-dev/pylint", "pytest-dev/pytest"),
    *("pyvista/pyvista", "scikit-learn/scikit-learn", "sphinx-doc/sphinx", "sqlfluff/sqlfluff"),
    "sympy/sympy",
}
_SWE_GYM = {
    *("bokeh/bokeh", "conan-io/conan", "dask/dask", "facebookresearch/hydra", "getmoto/moto"),
    *("iterative/dvc", "modin-project/modin", "pandas-dev/pandas", "project-monai/monai"),
    *("pydantic/pydantic", "python/mypy"),
}
_OLD_SMITH_IMAGE = "swesmith.x86_64."

NEED_THE_INTERNET = {f"psf__requests-{number}" for number in (1724, 1766, 1921, 2317)}
"""Those of SWE-bench Verified whose tests call httpbin.org."""


def stated_image(task: Task) -> str | None:
    """The image that the row names, as a registry knows it."""
    # `image` could be anyone's column, so it counts only in SWE-bench's own rows.
    columns = ["image_name", "docker_image", *(["image"] if _is_pull_request(task) else [])]
    values = (task.row.get(column) for column in columns)
    name = next((own.strip() for own in values if isinstance(own, str) and own.strip()), None)
    if name and name.startswith(_OLD_SMITH_IMAGE):
        return f"jyangballin/{name.replace('__', '_1776_')}".lower()
    return name


def implied_image(task: Task) -> str | None:
    """The image of a SWE-bench or SWE-Gym row, which follows from its id."""
    is_rebench = "docker_image" in task.row or "install_config" in task.row
    if is_rebench or not _is_pull_request(task):
        return None
    name = task.instance_id.lower()
    if task.repo.lower() in _SWE_BENCH:
        return f"swebench/sweb.eval.x86_64.{name.replace('__', '_1776_')}"
    if task.repo.lower() in _SWE_GYM:
        return f"xingyaoww/sweb.eval.x86_64.{name.replace('__', '_s_')}"
    return None


def needs_image(task: Task) -> bool:
    """Whether its tests were validated in an environment of their own."""
    marks = {"docker_image", "install_config", "environment_setup_commit", "eval_script"}
    is_like_swe_bench = _is_pull_request(task) and "version" in task.row
    return is_swe_smith(task) or is_like_swe_bench or not marks.isdisjoint(task.row)


def is_swe_smith(task: Task) -> bool:
    """By its repository's name, or its image's."""
    return task.repo.startswith("swesmith/") or _OLD_SMITH_IMAGE in (stated_image(task) or "")


def commit_holds_the_bug(row: Mapping[str, Any]) -> bool:
    """In SWE-smith's older rows, `base_commit` is not the code that `patch` applies to."""
    is_old = str(row.get("image_name")).strip().startswith(_OLD_SMITH_IMAGE)
    return is_old and str(row.get("repo")).strip().startswith("swesmith/")


def paths_in(patch: str) -> list[str]:
    """The files that a git patch names, in its order. Of a rename, both names."""
    pairs = re.findall(r'^diff --git "?a/(.*?)"? "?b/(.*?)"?\r?$', patch, re.MULTILINE)
    return list(dict.fromkeys(path for pair in pairs for path in pair))


def _is_pull_request(task: Task) -> bool:
    """Whether its id is `owner__name-NUMBER`. That of `tasks from-git` ends in 12 hex digits."""
    prefix = re.escape(task.repo.replace("/", "__"))
    return bool(re.fullmatch(rf"{prefix}-\d{{1,7}}", task.instance_id, re.IGNORECASE))
