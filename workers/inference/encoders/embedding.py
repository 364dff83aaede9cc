"""Embedding texts of any length, by averaging the embeddings of their chunks."""

import math
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from needle.errors import UsageError
from needle.messages import Embedding
from needle.workers.inference.encoders.auxiliary_model import AuxiliaryModel

MAX_TEXT_CHARACTERS = 4_000_000
# A longer text is sent in chunks, between which the embedder serves other callers.
_CHUNK = re.compile(r".{1,8000}\Z|.{4000,8000}\s|.{8000}", re.DOTALL)


async def embed_texts(
    embedder: AuxiliaryModel[str, Embedding], texts: Sequence[str]
) -> list[Embedding]:
    """Return one embedding for each text, to which all of that text contributes."""
    for index, text in enumerate(texts):
        if len(text) > MAX_TEXT_CHARACTERS:
            raise UsageError(
                f"Text {index} has {len(text):,} characters, and the limit for one vector is "
                f"{MAX_TEXT_CHARACTERS:,}. Split it."
            )
    chunks = [_CHUNK.findall(text) or [""] for text in texts]
    embeddings = iter(await embedder.map([chunk for each in chunks for chunk in each]))
    return [average_embeddings(list(islice(embeddings, len(each)))) for each in chunks]


def average_embeddings(parts: Sequence[Embedding]) -> Embedding:
    """Return the mean, weighted by token count and scaled to the parts' mean norm."""
    if len(parts) == 1:
        return parts[0]
    token_count = sum(part.tokens for part in parts)
    mean = sum(part.vector * (part.tokens / token_count) for part in parts)
    norm = sum(_compute_norm(part.vector) * part.tokens for part in parts) / token_count
    return Embedding(mean * (norm / _compute_norm(mean)), token_count)


def _compute_norm(vector: Any) -> float:
    return math.sqrt(vector @ vector)
