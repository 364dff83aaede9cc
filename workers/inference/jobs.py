"""The messages that an inference actor receives, and its settings."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from needle.channels import ThreadChannel
from needle.errors import UsageError, require_count, require_seconds
from needle.messages import Priority

if TYPE_CHECKING:  # A lazy import would be resolved by `dataclass`, and load MLX.
    from needle.dialects import Dialect
    from needle.workers.inference.prompting.preparation import PreparedRequest


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """How an actor runs a language model. `MLXModel` describes each one."""

    cache_bytes: int | None
    prefix_cache: bool
    disk_cache: bool
    drafts: bool
    max_batch: int
    dtype: Literal["auto", "stored"]
    idle_unload: float | None
    adapter: str | None
    dialect: type[Dialect] | None
    draft_model: str | None

    def __post_init__(self) -> None:
        require_count("max_batch", self.max_batch, 1)
        if self.cache_bytes is not None:
            require_count("cache_bytes", self.cache_bytes, 1)
        if self.dtype not in ("auto", "stored"):
            raise UsageError(f'dtype must be "auto" or "stored", not {self.dtype!r}.')
        if self.draft_model and not self.drafts:
            raise UsageError("draft_model has no effect with drafts=False. Remove one of them.")
        require_seconds("idle_unload", self.idle_unload)


@dataclass(frozen=True, slots=True)
class Job[R]:
    """A request for an engine. Closing `replies` cancels it, and an exception there ends it.

    Attributes:
        fairness_key: Waiting jobs are admitted round-robin by this key.
        skips_queue: Whether it joins the next forward pass without waiting for a batch slot.
        reports_progress: Whether it receives the `Progress` of the model's load.
        prepared: The tokenized request, if the caller has computed it.
    """

    request: R
    replies: ThreadChannel[Any]
    priority: Priority = "interactive"
    fairness_key: Hashable = None
    skips_queue: bool = False
    reports_progress: bool = False
    prepared: PreparedRequest | None = None


@dataclass(frozen=True, slots=True)
class UnloadRequest:
    """Unloads the model after its jobs have ended, unless it has a user by then."""

    replies: ThreadChannel[None]


class WorkCancelled(BaseException):
    """Interrupts a load that no job waits for any more, or any work at interpreter exit."""


async def receive_reply[T](replies: ThreadChannel[T | Exception]) -> T:
    """Return a job's next reply, or raise it if it is an exception."""
    if isinstance(reply := await replies.receive(), Exception):
        raise reply
    return reply
