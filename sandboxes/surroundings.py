"""Which root a sandbox gets: an image, a Python environment, or just the host's programs."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandboxes.errors import SandboxError
from sandboxes.images import Images
from sandboxes.protocol import Spec
from sandboxes.roots import PythonEnvironment, Root


class Surroundings:
    """The roots that this machine can give."""

    def __init__(self, interpreter: Path, images: Images | None) -> None:
        self.interpreter = interpreter
        self.images = images

    @contextmanager
    def lease(self, spec: Spec) -> Iterator[Root]:
        """It blocks, since an image may have to be fetched. That is not evicted in the block."""
        if spec.image:
            if self.images is None:
                raise SandboxError(f"The image {spec.image} is needed, but sandbox.images is null.")
            with self.images.lease(spec.image, spec.tree, spec.withheld) as root:
                yield root
        elif spec.writable or spec.tree is None:
            yield self._python.root(spec.tree)
        else:
            yield Root()

    @functools.cached_property
    def _python(self) -> PythonEnvironment:
        return PythonEnvironment(self.interpreter)
