"""The per-call context that the runtime passes to a tool."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

logger = logging.getLogger("needle.progress")


@dataclass(frozen=True, slots=True)
class Context[Deps]:
    """The run's `deps` and the ID of the current call.

    The runtime supplies any tool parameter of this type, and hides it from the model.
    """

    deps: Deps
    call_id: str
    _on_progress: Callable[[str, str], None] | None = field(default=None, repr=False, compare=False)

    def progress(self, message: str) -> None:
        """Send a progress message to the run's stream and to the log. This is thread-safe."""
        logger.info("%s", message, extra={"call_id": self.call_id})
        if self._on_progress:
            self._on_progress(self.call_id, str(message))
