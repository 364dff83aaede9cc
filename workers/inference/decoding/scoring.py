"""Scoring continuations of a prompt, by teacher forcing."""

from collections import defaultdict

from needle.errors import ContextLengthError, UsageError
from needle.messages import ScoreRequest, ScoreResult
from needle.workers.inference.decoding.sampling import Sampler, SamplingPlan
from needle.workers.inference.jobs import Job
from needle.workers.inference.scheduling.sequence import SequenceState
from needle.workers.inference.tokenizer import Tokenizer
from needle.workers.inference.tokens import count_common_prefix


class ScoreAccumulator:
    """The totals of one request, to which each of its decoders adds."""

    def __init__(self, continuation_count: int, decoder_count: int) -> None:
        self.logprobs = [0.0] * continuation_count
        self.unfinished_count = decoder_count
        self.forward_pass_count = 0


class ScoreDecoder:
    """Scores the continuations that differ only in their last token, with one sequence.

    Args:
        shared_tokens: The tokens of those continuations before the last.
        last_tokens: The last token of each, by its index in the request.
    """

    def __init__(
        self,
        sequence: SequenceState,
        shared_tokens: list[int],
        last_tokens: dict[int, int],
        totals: ScoreAccumulator,
    ) -> None:
        self.sequence = sequence
        self.is_finished = False
        self._shared_tokens = shared_tokens
        self._last_tokens = last_tokens
        self._totals = totals

    @property
    def remaining_tokens(self) -> list[int]:
        """The tokens that are still to be forced. As a draft, they take one forward pass."""
        return self._shared_tokens[len(self.sequence.output_tokens) :]

    def plan_lookups(self, plan: SamplingPlan, logit_index: int, logit_count: int) -> None:
        """Add the log probabilities that `advance` will read to `plan`."""
        forced_tokens = self.remaining_tokens[:logit_count]
        plan.lookups += enumerate(forced_tokens, logit_index)
        if len(forced_tokens) < logit_count:
            last_index = logit_index + len(forced_tokens)
            plan.lookups += [(last_index, token) for token in self._last_tokens.values()]

    def advance(self, draft: list[int], sampler: Sampler, logit_index: int) -> int:
        """Score one token for each position that has logits. All of `draft` is accepted."""
        for index in range(logit_index, logit_index + len(draft) + 1):
            next_tokens = self.remaining_tokens[:1]
            for continuation, last_token in self._last_tokens.items():
                token = next_tokens[0] if next_tokens else last_token
                self._totals.logprobs[continuation] += sampler.get_logprob(index, token)
            self.sequence.tokens += next_tokens
            self.is_finished = not next_tokens
        return len(draft)

    def finish(self) -> ScoreResult | None:
        """Return the request's result if this is the last of its decoders to finish."""
        totals = self._totals
        totals.unfinished_count -= 1
        totals.forward_pass_count = max(totals.forward_pass_count, self.sequence.forward_pass_count)
        if totals.unfinished_count:
            return None
        return ScoreResult(tuple(totals.logprobs), totals.forward_pass_count)


def create_score_decoders(
    job: Job[ScoreRequest], tokenizer: Tokenizer, max_length: int
) -> list[ScoreDecoder]:
    request = job.request
    if not (request.continuations and all(request.continuations)):
        raise UsageError(f"continuations must be non-empty strings, not {request.continuations!r}.")
    prefix = [*tokenizer.bos_token_ids, *tokenizer.encode([request.prefix])]
    # Tokenized after the prompt, since a tokenizer treats the start of a text differently.
    texts = [prefix + tokenizer.encode([request.prompt + each]) for each in request.continuations]
    prompt = prefix + tokenizer.encode([request.prompt])
    prompt = prompt[: min(count_common_prefix(prompt, tokens[:-1]) for tokens in texts)]
    if not prompt:
        raise UsageError("prefix and prompt have no token before the continuations.")
    if (length := max(map(len, texts))) > max_length:
        raise ContextLengthError(
            f"The text to score has {length:,} tokens, but the context has {max_length:,}."
        )
    groups: defaultdict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
    for index, tokens in enumerate(texts):
        groups[tuple(tokens[len(prompt) : -1])][index] = tokens[-1]
    totals = ScoreAccumulator(len(texts), len(groups))
    prefix_length = min(len(prefix), len(prompt) - 1)  # The last token has to yield logits.
    return [
        ScoreDecoder(
            SequenceState(job, list(prompt), prefix_length, keeps_cache=False),
            list(shared_tokens),
            last_tokens,
            totals,
        )
        for shared_tokens, last_tokens in groups.items()
    ]
