"""Package layout; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

RECIPES = "codescout_jax.config.recipes"

setup(
    # configs/ ships inside the package, so `--config quickstart` works anywhere.
    packages=[*find_packages(include=["codescout_jax*", "sandboxes*"]), RECIPES],
    package_dir={"": ".", RECIPES: "configs"},
    package_data={
        "": [
            "py.typed",
            "**/*.yaml",
            "**/*.jinja",
            "**/*.json",
            "**/*.js",
            "**/*.css",
            "**/*.html",
            "**/*.sh",
        ],
        "sandboxes": ["recipes/*"],
        "codescout_jax.tasks": ["harbor_examples/**/*"],
    },
)
