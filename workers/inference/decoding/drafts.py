"""Speculative decoding: proposing a sequence's next tokens, which the forward pass verifies.

A sequence's drafts come only from its own conversation and its tools' schemas. Sequences share
nothing but the acceptance rate of each kind of draft token.
"""

import functools
import logging
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

from needle.messages import Call, Query, ToolSpec, Turn
from needle.workers.inference.decoding.call_proposer import ToolCallProposer, ToolIndex
from needle.workers.inference.decoding.costs import MAX_MODEL_DRAFT_LENGTH, ForwardCostModel
from needle.workers.inference.decoding.draft_model import DraftModel
from needle.workers.inference.decoding.draft_spans import (
    PRIOR_ACCEPTANCE_RATES,
    DraftKind,
    DraftSpans,
    get_kind_at,
    remove_prefix,
)
from needle.workers.inference.decoding.turn_decoder import TurnDecoder
from needle.workers.inference.scheduling.sequence import SequenceState
from needle.workers.inference.tokenizer import Tokenizer

logger = logging.getLogger("needle.inference")

MAX_DRAFT_LENGTH = 48
_MAX_CALL_START_OFFSET = 24  # A turn's first call is expected within this many tokens.
_NGRAM_SEARCH_TOKENS = 8192  # Only the end of a conversation is searched.
_NGRAM_KINDS: dict[int, DraftKind] = {
    8: "ngram8",
    4: "ngram4",
    3: "ngram3",
    2: "ngram2",
    1: "ngram1",
}
_PRIOR_WEIGHT = 8  # The number of verified tokens that a prior rate counts as.


@dataclass(slots=True)
class Draft:
    """Proposed tokens, with the kind of each if their acceptance should be recorded."""

    tokens: list[int] = field(default_factory=list)
    kinds: list[DraftKind] = field(default_factory=list)

    def truncate(self, length: int) -> None:
        del self.tokens[length:], self.kinds[length:]


class DraftProposer:
    """Drafts tool calls from their schemas, and other text by n-gram lookup in the conversation.

    A `draft_model` drafts for the sequences whose own draft is less likely to be accepted.
    """

    def __init__(
        self, tokenizer: Tokenizer, costs: ForwardCostModel, draft_model: DraftModel | None = None
    ) -> None:
        self.costs = costs
        self.draft_model = draft_model
        self._tokenizer = tokenizer
        self._dialect = tokenizer.dialect
        self._verified_counts: Counter[DraftKind] = Counter()
        self._accepted_counts: Counter[DraftKind] = Counter()
        self._get_tool_index = functools.lru_cache(maxsize=64)(ToolIndex)
        self._get_example_calls = functools.lru_cache(maxsize=64)(self._render_example_calls)
        self._call_proposers: weakref.WeakKeyDictionary[TurnDecoder, ToolCallProposer] = (
            weakref.WeakKeyDictionary()
        )

    def propose(
        self, decoders: Sequence[TurnDecoder], base_token_count: int
    ) -> dict[SequenceState, Draft]:
        """Return a draft for each sequence, limited to the tokens that are expected to save time.

        `base_token_count` is the size of the forward pass without drafts.
        """
        drafts = {decoder: self._propose_draft(decoder) for decoder in decoders}
        model_decoders, length = self._plan_model_drafts(drafts, base_token_count)
        if self.draft_model and length:
            for decoder, tokens in self.draft_model.propose(model_decoders, length).items():
                drafts[decoder] = _limit_draft(Draft(tokens, ["draft_model"] * length), decoder)
        self._truncate_drafts(list(drafts.values()), base_token_count)
        return {decoder.sequence: draft for decoder, draft in drafts.items()}

    def expects_gain(self, decoders: Sequence[TurnDecoder]) -> bool:
        """Return whether `propose` would draft for a decode pass now. It runs no model."""
        drafts = {decoder: self._propose_draft(decoder) for decoder in decoders}
        _, model_draft_length = self._plan_model_drafts(drafts, len(decoders))
        self._truncate_drafts(list(drafts.values()), len(decoders))
        return bool(model_draft_length) or any(draft.tokens for draft in drafts.values())

    def record_acceptance(self, draft: Draft, accepted_count: int) -> None:
        """Update the acceptance rates. The tokens after the first rejected one do not count."""
        self._verified_counts.update(draft.kinds[: accepted_count + 1])
        self._accepted_counts.update(draft.kinds[:accepted_count])

    def _plan_model_drafts(
        self, drafts: dict[TurnDecoder, Draft], base_token_count: int
    ) -> tuple[list[TurnDecoder], int]:
        """Return the decoders that the draft model should serve, and the length of its drafts."""
        if not self.draft_model:
            return [], 0
        rate = self._estimate_acceptance_rate("draft_model")
        model_yield = sum(self._list_probabilities(["draft_model"] * MAX_MODEL_DRAFT_LENGTH))
        decoders = [
            decoder
            for decoder, draft in drafts.items()
            if self.draft_model.supports_sequence(decoder.sequence)
            and sum(self._list_probabilities(draft.kinds)) < model_yield
        ]
        if not decoders:
            return [], 0
        return decoders, self.costs.choose_model_draft_length(
            self.draft_model.costs, rate, len(decoders), base_token_count, len(drafts)
        )

    def _truncate_drafts(self, drafts: list[Draft], base_token_count: int) -> None:
        """Keep the likeliest tokens of all `drafts`, as many as are expected to save time."""
        candidates = [
            (probability, draft_index)
            for draft_index, draft in enumerate(drafts)
            for probability in self._list_probabilities(draft.kinds)
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        probabilities = [probability for probability, _ in candidates]
        token_count = self.costs.choose_draft_length(probabilities, base_token_count, len(drafts))
        lengths = Counter(draft_index for _, draft_index in candidates[:token_count])
        for draft_index, draft in enumerate(drafts):
            draft.truncate(lengths[draft_index])

    def _list_probabilities(self, kinds: list[DraftKind]) -> list[float]:
        """A token is accepted only if all earlier tokens of its draft are."""
        return list(accumulate(map(self._estimate_acceptance_rate, kinds), mul))

    def _estimate_acceptance_rate(self, kind: DraftKind) -> float:
        prior_count = PRIOR_ACCEPTANCE_RATES[kind] * _PRIOR_WEIGHT
        accepted_count = self._accepted_counts[kind] + prior_count
        return accepted_count / (self._verified_counts[kind] + _PRIOR_WEIGHT)

    def _propose_draft(self, decoder: TurnDecoder) -> Draft:
        try:
            spans = self._predict_call(decoder) if decoder.parser.accepts_calls else None
        except Exception:  # An unusual schema or call must not fail the entire batch.
            logger.debug("Could not draft a tool call", exc_info=True)
            spans = None
        draft = self._tokenize_spans(spans) if spans else self._look_up_ngram(decoder)
        return _limit_draft(draft, decoder)

    def _predict_call(self, decoder: TurnDecoder) -> DraftSpans | None:
        """Predict the rest of the JSON call that the model is generating, or is about to."""
        if not (self._dialect and (delimiters := self._dialect.framing.around_json)):
            return None
        call_start, call_end = delimiters
        request, parser = decoder.request, decoder.parser
        output_tokens = decoder.sequence.output_tokens
        if decoder not in self._call_proposers:
            tool_index = self._get_tool_index(request.tools)
            self._call_proposers[decoder] = ToolCallProposer(request, tool_index)
        proposer = self._call_proposers[decoder]
        spans: DraftSpans | None
        if parser.partial_call:
            spans = proposer.complete_call(parser.partial_call, decoder.output.calls)
        elif preamble := parser.predict_preamble():
            output_text = self._tokenizer.ll_tokenizer.decode_str(output_tokens)
            spans = remove_prefix([(preamble, "preamble")], output_text)
        elif not decoder.output.calls and len(output_tokens) <= _MAX_CALL_START_OFFSET:
            output_text = self._tokenizer.ll_tokenizer.decode_str(output_tokens)
            if (answer_text := parser.strip_preamble(output_text)) is None:
                return None
            # After results, a call is likely only if a preamble has announced it.
            is_call_likely = isinstance(request.history[-1], Query) or answer_text != output_text
            kind: DraftKind = "call_start" if is_call_likely else "call_start_after_results"
            spans = [(call_start, kind), *proposer.complete_call("", [])]
            spans = remove_prefix(spans, answer_text)
        else:
            return None
        if spans and spans[-1][0].endswith("}"):
            return [*spans, (call_end, "call_end")]
        return spans

    def _tokenize_spans(self, spans: DraftSpans) -> Draft:
        """Tokenize the spans as one text. Each token gets the least likely kind of its bytes."""
        encoded_spans = [(text.encode(errors="replace"), kind) for text, kind in spans]
        draft = Draft(self._tokenize_bytes(b"".join(text for text, _ in encoded_spans)))
        byte_kinds = [
            get_kind_at(kind, offset) for text, kind in encoded_spans for offset in range(len(text))
        ]
        end = 0
        for token in draft.tokens:
            start, end = end, end + len(self._tokenizer.detokenize([token]))
            kinds = byte_kinds[start:end] or ["arbitrary"]
            draft.kinds.append(min(kinds, key=PRIOR_ACCEPTANCE_RATES.__getitem__))
        return draft

    def _look_up_ngram(self, decoder: TurnDecoder) -> Draft:
        """Propose what followed the previous occurrence of the output's last tokens.

        It compares bytes, because a word that is copied from a quoted string has other tokens.
        """
        sequence, detokenize = decoder.sequence, self._tokenizer.detokenize
        output_tokens = sequence.output_tokens
        search_start = max(sequence.prefix_length, len(sequence.tokens) - _NGRAM_SEARCH_TOKENS)
        text = detokenize(sequence.tokens[search_start:])
        if decoder.parser.state == "calls":
            text = self._get_example_calls(decoder.request.tools) + text
        for length in _NGRAM_KINDS:
            ngram = detokenize(output_tokens[-length:]).lstrip()
            if length <= len(output_tokens) and ngram and (offset := text.rfind(ngram, 0, -1)) >= 0:
                tokens = self._tokenize_bytes(text[offset + len(ngram) :][: 4 * MAX_DRAFT_LENGTH])
                match_lengths = range(length, length + len(tokens))
                return Draft(tokens, [_get_ngram_kind(each) for each in match_lengths])
        return Draft()

    def _render_example_calls(self, tools: tuple[ToolSpec, ...]) -> bytes:
        """Return a call of each tool for n-gram lookup, if the dialect's calls are not JSON."""
        if not self._dialect or self._dialect.framing.around_json:
            return b""
        calls = tuple(
            Call(tool.name, dict.fromkeys(tool.parameters.get("properties", ()), ""))
            for tool in tools
        )
        pieces = self._dialect.turn(Turn(calls=calls))
        return self._tokenizer.detokenize(self._tokenizer.encode(pieces))

    def _tokenize_bytes(self, text: bytes) -> list[int]:
        # A control token is safe in a draft, since it is accepted only if the model samples it.
        return self._tokenizer.ll_tokenizer.tokenize_bytes(text, parse_special=True)


def _limit_draft(draft: Draft, decoder: TurnDecoder) -> Draft:
    """Truncate `draft` to the context and to what the grammar allows, and return it."""
    draft.truncate(min(MAX_DRAFT_LENGTH, decoder.max_length - len(decoder.sequence.tokens)))
    if decoder.sampler.matcher and draft.tokens:
        draft.truncate(decoder.sampler.matcher.validate_tokens(draft.tokens))
    return draft


def _get_ngram_kind(match_length: int) -> DraftKind:
    return next(kind for length, kind in _NGRAM_KINDS.items() if length <= match_length)
