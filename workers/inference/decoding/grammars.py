"""Selecting the grammar and the parser that constrain a turn."""

import functools
from dataclasses import dataclass, field

from llguidance import LLMatcher

from needle.dialects.base import Dialect
from needle.dialects.grammar import ANSWER, build_json_grammar
from needle.dialects.markers import join_pieces, split_markers
from needle.dialects.parser import Parser
from needle.errors import ModelLoadError
from needle.messages import Call, GenerationRequest, RequestConstraints, Results, Turn
from needle.workers.inference.tokenizer import Tokenizer
from needle.workers.inference.tokens import count_common_prefix


@dataclass(frozen=True, slots=True)
class DecodingConstraints:
    """The parser and the grammar of one turn.

    Attributes:
        matcher: A grammar for the entire turn.
        output_matcher: A grammar for a JSON answer, which applies after any reasoning.
        forced_prefix: The tokens that the turn starts with.
    """

    parser: Parser
    matcher: LLMatcher | None = None
    output_matcher: LLMatcher | None = None
    forced_prefix: list[int] = field(default_factory=list)


class GrammarCache:
    """Compiles each grammar once, and gives every turn its own copy of the matcher."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._get_matcher = functools.lru_cache(maxsize=64)(self._compile_grammar)
        if (dialect := tokenizer.dialect) and (
            error := self._get_matcher(dialect.grammar()).get_error()
        ):
            name = type(dialect).__name__
            raise ModelLoadError(f"The grammar of the {name} dialect is invalid: {error}")

    def _compile_grammar(self, grammar: str) -> LLMatcher:
        markers = self._tokenizer.markers
        grammar = "".join(
            piece if isinstance(piece, str) else f"<[{markers[piece.name]}]>"
            for piece in split_markers(grammar, markers.keys())
        )
        return LLMatcher(self._tokenizer.ll_tokenizer, grammar, log_level=0)

    def create_constraints(self, request: GenerationRequest) -> DecodingConstraints:
        dialect = self._tokenizer.get_dialect(request.system, request.sampling.thinking)
        if request.schema is not None:
            matcher = self._get_matcher(build_json_grammar(request.schema))
            if matcher.is_error():  # Validation enforces what a grammar cannot express.
                matcher = self._get_matcher(build_json_grammar({}))
            parser = dialect.parser(()) if dialect else Parser()
            return DecodingConstraints(parser, output_matcher=matcher.deep_copy())
        if not dialect:
            return DecodingConstraints(Parser())
        last_entry = request.history[-1]
        results = last_entry if isinstance(last_entry, Results) else None
        if results and dialect.must_answer(results):
            return DecodingConstraints(dialect.parser(()), self._get_matcher(ANSWER).deep_copy())
        tool_choice = request.constraints.tool_choice
        tools = () if tool_choice == "none" else request.tools
        parser, forced_text = dialect.start_turn(tools, results)
        forced_prefix = self._tokenizer.encode(forced_text)
        if not request.tools:
            return DecodingConstraints(parser, forced_prefix=forced_prefix)
        grammar = dialect.grammar() if tools else dialect.prose_grammar(join_pieces(forced_text))
        if tool_choice == "required":
            starts = sorted(
                self._encode_common_start(dialect, variants, results)
                for variants in _list_call_variants(request.constraints)
            )
            forced_prefix = starts[0][: count_common_prefix(starts[0], starts[-1])]
            if len(starts) > 1:
                grammar, parser.expects_overrides = _build_choice_grammar(starts), True
        matcher = self._get_matcher(grammar).deep_copy()
        return DecodingConstraints(parser, matcher, forced_prefix=forced_prefix)

    def _encode_common_start(
        self, dialect: Dialect, variants: list[tuple[Call, ...]], results: Results | None
    ) -> list[int]:
        first, second = (
            self._tokenizer.encode(dialect.turn(Turn(calls=calls), results)) for calls in variants
        )
        return first[: count_common_prefix(first, second)]


def _list_call_variants(constraints: RequestConstraints) -> list[list[tuple[Call, ...]]]:
    """Return, for each allowed start of a turn, two lists of calls that differ right after it."""
    if constraints.forced_calls:
        *complete, last = constraints.forced_calls
        variants = ({**last.arguments, constraints.next_argument: value} for value in ("a", 1))
        return [[(*complete, Call(last.name, arguments)) for arguments in variants]]
    if not constraints.tool_names:
        return [[(Call("a", {}),), (Call("Z", {}),)]]
    return [[(Call(name, {}),), (Call(name, {"a": 1}),)] for name in constraints.tool_names]


def _build_choice_grammar(starts: list[list[int]]) -> str:
    """Return a grammar for one of `starts` and then any tokens, which only the parser checks."""
    choices = (" ".join(f"<[{token}]>" for token in start) for start in starts)
    return f"start: ({' | '.join(choices)}) <[*]>*"
