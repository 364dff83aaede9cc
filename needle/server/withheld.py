"""The withheld calls of recent chat completions, which a client's history does not contain."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence

from needle.messages import Outcome

_MAX_MESSAGES = 1024


class WithheldCallCache:
    """Maps an assistant's message to the calls that were withheld from it. It is thread-safe.

    Without them, a model would try such a call again, and a user could not confirm it.
    """

    def __init__(self) -> None:
        self._outcomes: OrderedDict[bytes, Sequence[Outcome]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Sequence[Outcome]:
        return self._outcomes.get(key, ())

    def add(self, key: bytes, outcomes: Sequence[Outcome]) -> None:
        with self._lock:
            if not outcomes:  # The same message may have had some before.
                self._outcomes.pop(key, None)
                return
            self._outcomes[key] = outcomes
            if len(self._outcomes) > _MAX_MESSAGES:
                self._outcomes.popitem(last=False)


def extend_key(key: bytes, text: str, call_ids: Sequence[str]) -> bytes:
    """Return the key of a message. It depends on `key`, and so on every earlier message."""
    content = "\0".join([text.strip(), *call_ids]).encode(errors="surrogatepass")
    return hashlib.sha256(key + content).digest()
