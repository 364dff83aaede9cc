"""Whether a URL or a search query may leave the machine without approval."""

import json
import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Literal
from urllib.parse import unquote

from needle.agent.policy.grounding import normalize_text
from needle.messages import ToolSpec

type Origin = Literal[
    "user",  # A query of the outermost run.
    "system",  # A system prompt that the app wrote.
    "web",  # A result of `webfetch` or `search`.
    "tool",  # Another tool's result, or the prompt of a run that a tool started.
    "error",  # A failed call's message.
    "argument",  # A value that a model passed to a tool, which any later result may repeat.
    "key",  # A key within such arguments.
    "opened",  # A URL that `webfetch` has requested.
]

_SCHEME = re.compile(r"(?i)https?://")
_URL_START = r"(?<![a-zA-Z0-9_./@=-])"
_URL_END = r"""/?(?=[.,;:!?*_`]*(?:$|[^!-~]|["'<>\\)\]}#]))"""
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Scripts with no space between words.
# A span with one of these runs on from a URL into the text around it.
_URL_OVERRUN = re.compile(rf"""[^!-~\w]|["<>\\`]|[a-zA-Z0-9][{_UNSPACED}]""")
_BARE_HOST = re.compile(r"(?:[\w-]+(?:\.[\w-]+)+|localhost)(?::\d+)?(?:[/?]|$)")
_URL_IN_TEXT = re.compile(r"(?i)https?://\S+|\bwww\.\S+|\b[\w-]+(?:\.[\w-]+)+/\S*")
_WORD = re.compile(rf"[{_UNSPACED}]+|[^\W_{_UNSPACED}]+")
_CLAUSE_END = re.compile(r"[.,;!?]\s+(?=\S)|[\n\u3002\uff0c\uff1b\uff01\uff1f](?=\s*\S)")
_MIN_FRAGMENT_LENGTH = 4  # A shorter word occurs inside others by chance.
_MIN_CREDENTIAL_LENGTH = 6


class OutboundIndex:
    """The texts that a model has seen, in order, and its tools. Both are read on first use."""

    def __init__(
        self, texts: Iterable[tuple[Origin, str]] = (), specs: Iterable[ToolSpec] = ()
    ) -> None:
        self._unread_texts = texts
        self._unread_specs = specs

    def is_url_trusted(self, url: str) -> bool:
        """Return whether the user, the app or an outside source supplied all of `url`.

        A tool may repeat its arguments in any form. So its result counts only while every argument
        so far has consisted of the user's own words, and only for a URL that has none of them.
        """
        url = url.strip().partition("#")[0]
        url_words, url_letters = _split_words(unquote(url)), _join_letters(unquote(url))
        # In a table or a list, a separator would join the URL to the next field.
        trusts_tools = not re.search(r"[,|]|'[:;]", url)
        for origin, text in self._texts:
            if origin in ("user", "system"):
                if _contains_url(text, url, scheme_optional=True):
                    return True
            elif origin == "opened":
                if text.strip().partition("#")[0] == url:
                    return True
            elif origin == "web" or (origin == "tool" and trusts_tools):
                if _contains_url(text, url):
                    return True
            elif origin in ("argument", "key") and trusts_tools:
                words = _split_words(text)
                if origin == "argument" or not words <= self._schema_words:
                    is_copied = words <= self._user_words | self._schema_words
                    trusts_tools = is_copied and not _overlaps(words, url_words, url_letters)
        return False

    def find_private_word(self, query: str) -> str | None:
        """Return a word of a search query that may be private, or `None` if there is none."""
        words = _split_words(unquote(query))
        if private := words & self._private_words:
            return min(private)
        # Also split, joined or truncated.
        unknown = words - self._public_words
        joined = "".join(
            w for w in _WORD.findall(normalize_text(query)) if w in unknown or len(w) < 3
        )
        fragments = [w for w in unknown if len(w) >= _MIN_FRAGMENT_LENGTH and not w.isalpha()]
        for word in self._private_words if unknown else ():
            is_embedded = len(word) >= _MIN_CREDENTIAL_LENGTH and word in joined
            if is_embedded or any(fragment in word for fragment in fragments):
                return word
        return None

    @cached_property
    def _texts(self) -> list[tuple[Origin, str]]:
        return list(self._unread_texts)

    def _select_texts(self, *origins: Origin) -> list[str]:
        return [text for origin, text in self._texts if origin in origins]

    @cached_property
    def _user_words(self) -> set[str]:
        return _split_words("\n".join(self._select_texts("user")))

    @cached_property
    def _schema_words(self) -> set[str]:
        schemas = [spec.parameters for spec in set(self._unread_specs)]
        return _split_words(json.dumps(schemas, default=str, ensure_ascii=False))

    @cached_property
    def _public_words(self) -> set[str]:
        """The words of web results, and those that the user gave to be searched for."""
        queries = self._select_texts("user")
        latest = queries[-1] if queries else ""
        words = _split_words("\n".join(self._select_texts("web")))
        if urls := _URL_IN_TEXT.findall(latest):
            # The request names its source, so the rest of it was not written as a search.
            return words | _split_words(" ".join(urls))
        words |= {word for word in self._user_words if not _is_credential_shaped(word)}
        return words if _CLAUSE_END.search(latest) else words | _split_words(latest)

    @cached_property
    def _private_words(self) -> set[str]:
        texts = self._select_texts("user", "system", "tool", "error")
        # A short word in lower case is nearly always a function word, in any language.
        significant = [
            word
            for word in _WORD.findall(unicodedata.normalize("NFKC", _unescape("\n".join(texts))))
            if len(word) >= _MIN_FRAGMENT_LENGTH or not (word.isalpha() and word.islower())
        ]
        return {
            word for word in _split_words(" ".join(significant)) if len(word) > 1
        } - self._public_words


def _contains_url(text: str, url: str, *, scheme_optional: bool = False) -> bool:
    url = url.removesuffix("/")
    if not _SCHEME.match(url) or _URL_OVERRUN.search(url):
        return False
    forms = [url]
    if scheme_optional and _BARE_HOST.match(bare := _SCHEME.sub("", url, count=1)):
        forms.append(bare)
    return any(
        form in text and re.search(_URL_START + re.escape(form) + _URL_END, _unescape(text))
        for form in forms
    )


def _overlaps(words: Iterable[str], url_words: set[str], url_letters: str) -> bool:
    return any(
        word in url_words or (len(word) >= _MIN_FRAGMENT_LENGTH and word in url_letters)
        for word in words
    )


def _is_credential_shaped(word: str) -> bool:
    return len(word) >= _MIN_CREDENTIAL_LENGTH and not word.isalpha()


def _unescape(text: str) -> str:
    """A result is usually JSON, in which an escaped line break would join the next word."""
    return re.sub(r"\\[nrt]", " ", text)


def _join_letters(text: str) -> str:
    return "".join(_WORD.findall(normalize_text(text)))


def _split_words(text: str) -> set[str]:
    """Return the words without case or accents. In an unspaced script, each pair of characters."""
    words: set[str] = set()
    for word in set(_WORD.findall(normalize_text(_unescape(text)))):
        if len(word) > 1 and re.match(f"[{_UNSPACED}]", word):
            words.update(map("".join, pairwise(word)))
        else:
            words.add(word)
    return words
