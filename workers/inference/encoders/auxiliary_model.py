"""A caller's handle on an embedding or speech model.

Each has its own actor, so that its work never delays the language model's steps.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from needle.channels import ThreadChannel
from needle.messages import Progress
from needle.workers.inference.actor import Actor, Engine
from needle.workers.inference.jobs import Job, receive_reply
from needle.workers.inference.model import resolve_model_name

# Lazy, so that `import needle` loads neither MLX nor the optional mlx-audio.
lazy from needle.workers.inference.encoders.batch_engine import BatchEngine
lazy from needle.workers.inference.encoders.embedder import POOLING_CONFIG_PATH, Embedder
lazy from needle.workers.inference.encoders.whisper import Whisper
lazy from needle.workers.inference.loading.download import locate_model

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_TRANSCRIBER = "openai/whisper-base"

type ModelKind = Literal["embedder", "transcriber"]


class AuxiliaryModel[Input, Output]:
    """The model is loaded on first use. Handles with the same `kind` and `name` share it."""

    def __init__(self, kind: ModelKind, name: object) -> None:
        self.name = resolve_model_name(name, f"{kind} must be a hub id or a directory")
        self._actor = Actor.get_shared(self.name, kind, partial(_create_engine, kind, self.name))

    async def map(self, items: Sequence[Input]) -> list[Output]:
        """Return an output for each item. Cancellation discards the items not yet computed."""
        if not items:
            return []
        self._actor.users.add(self)
        with ThreadChannel[list[Output] | Exception]() as replies:
            self._actor.post(Job(items, replies))
            return await receive_reply(replies)

    async def aclose(self) -> None:
        """Unload the model, unless another handle uses it."""
        await self._actor.remove_user(self)


def _create_engine(
    kind: ModelKind, name: str, report: Callable[[Progress], None], checkpoint: Callable[[], None]
) -> Engine:
    if kind == "embedder":
        return BatchEngine(name, Embedder(name, locate_model(name, report, [POOLING_CONFIG_PATH])))
    return BatchEngine(name, Whisper(name, locate_model(name, report)))
