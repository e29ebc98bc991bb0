"""A `Backend` from a jail."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from sandboxes.local.bubblewrap import Bubblewrap
from sandboxes.local.layers import OverlayError
from sandboxes.local.shell import LocalShell, open_shell
from sandboxes.local.supervisor import Jail
from sandboxes.protocol import Spec
from sandboxes.surroundings import Surroundings
from sandboxes.threads import in_thread

logger = logging.getLogger(__name__)


class LocalBackend:
    """Its sandboxes are whole shells already, which reach their files with no command."""

    def __init__(self, jail: Jail, surroundings: Surroundings) -> None:
        self.jail = jail
        self._surroundings = surroundings

    @asynccontextmanager
    async def start(self, spec: Spec) -> AsyncIterator[LocalShell]:
        """See Backend."""
        lease = partial(self._surroundings.lease, spec)
        async with in_thread(lease, "root") as root, AsyncExitStack() as stack:
            try:
                shell = await stack.enter_async_context(open_shell(self.jail, spec, root))
            except OverlayError as error:
                self._give_up_overlays(error)
                shell = await stack.enter_async_context(open_shell(self.jail, spec, root))
            yield shell

    def _give_up_overlays(self, error: OverlayError) -> None:
        if self.jail != Bubblewrap("copy"):
            logger.warning(
                "No overlay can be mounted here (%s), "
                "so each sandbox holds a copy of its repository in memory. "
                "sandbox.layer=copy asks for that without this warning.",
                error,
            )
        self.jail = Bubblewrap("copy")
