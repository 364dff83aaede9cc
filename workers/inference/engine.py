"""A loaded language model, and the step that advances its batch: schedule, run, commit."""

from collections import Counter
from typing import Any

from needle.errors import ModelError, NeedleError, describe_error
from needle.messages import (
    PRIORITIES,
    ModelStatistics,
    Progress,
    ScoreRequest,
    WarmUpRequest,
)
from needle.workers.inference import device
from needle.workers.inference.decoding.draft_model import DraftModel
from needle.workers.inference.decoding.drafts import MAX_DRAFT_LENGTH, Draft, DraftProposer
from needle.workers.inference.decoding.scoring import ScoreDecoder, create_score_decoders
from needle.workers.inference.decoding.turn_decoder import TurnDecoder
from needle.workers.inference.forward_pass import BatchEntry, ForwardPass
from needle.workers.inference.jobs import EngineSettings, Job
from needle.workers.inference.loading.language_model import LoadedModel, Network
from needle.workers.inference.prompting.preparation import RequestPreparer
from needle.workers.inference.prompting.prompts import PromptEncoder
from needle.workers.inference.scheduling.cache import SegmentCache
from needle.workers.inference.scheduling.scheduler import (
    MAX_GPU_PREFILL_TOKENS,
    MAX_PREFILL_TOKENS,
    ScheduledSequence,
    Scheduler,
)
from needle.workers.inference.scheduling.sequence import SequenceState
from needle.workers.inference.scheduling.supervisor import Supervisor
from needle.workers.inference.scheduling.waiting_queue import WaitingQueue

_MAX_RECOMPUTED_TOKENS = 16  # What a rejected draft may cost a runner that cannot trim its cache.
_DRAFT_SEARCHES_PER_PASS = 4  # On average, while passes are pipelined. Each takes host time.


class Engine:
    """It computes tokens and log probabilities, and makes no decision about a call.

    Attributes:
        is_pipelined: Whether a decode pass is submitted before the previous one's tokens are read.
            On a CPU the host's share of a pass is too small to pay for the pass that this wastes
            at the end of each turn.
    """

    def __init__(self, model: LoadedModel, settings: EngineSettings) -> None:
        self.runner, self.tokenizer = model.network.runner, model.tokenizer
        self.is_pipelined = self.runner.is_packed and not device.is_cpu()
        self.forward_pass_count = self._cache_hits = self._cache_misses = 0
        self.prompts = PromptEncoder(model.name, model.tokenizer, model.max_length, model.remedy)
        self.preparer = RequestPreparer(self.tokenizer, self.prompts)
        self._model = model
        self._settings = settings
        self._supervisor = Supervisor()
        # A sequence without a decoder is a warm-up, which ends when its prefix is cached.
        self._decoders: dict[SequenceState, TurnDecoder | ScoreDecoder] = {}
        self._current_batch: list[SequenceState] = []
        self._lookahead: ForwardPass | None = None  # Submitted by one step for the next.
        self.scheduler = self._create_scheduler(model.network)
        self.draft_model = None
        if (network := model.draft_network) and network.costs:
            self.draft_model = DraftModel(
                network.runner,
                network.costs,
                self._create_scheduler(network),
                network.get_max_length(model.cache_capacity),
                self.runner.vocabulary_size,
            )
        costs = model.network.costs
        self.draft_proposer = costs and DraftProposer(self.tokenizer, costs, self.draft_model)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.sequences)

    def list_jobs(self) -> list[Job[Any]]:
        return list({id(each.job): each.job for each in self.scheduler.sequences}.values())

    def step(self, waiting: WaitingQueue) -> None:
        for sequence in [each for each in self.scheduler.sequences if each.job.replies.closed]:
            self._remove(sequence)
        self._admit_waiting(waiting)
        forward_pass, self._lookahead = self._lookahead, None
        is_lookahead = forward_pass is not None
        if forward_pass := forward_pass or self._submit_next_batch():
            self._current_batch = [entry.scheduled.sequence for entry in forward_pass.entries]
            self._count_pass(forward_pass)
            if self.is_pipelined:
                self._submit_lookahead(forward_pass, may_prefer_drafts=is_lookahead)
            self._decode(forward_pass)
        self._report_warm_ups()
        self._current_batch = []

    def recover(self, error: BaseException) -> bool:
        """Restart after a step that raised, or return `False` after too many restarts."""
        batch = [each for each in self._current_batch if each in self.scheduler.sequences]
        self._current_batch = []
        self.reset_cache()
        failed_sequences = self._supervisor.isolate_failure(error, batch, self.forward_pass_count)
        for sequence in failed_sequences or ():
            self._fail(sequence, ModelError(f"{self._model.name} failed: {describe_error(error)}"))
        return failed_sequences is not None

    def reset_cache(self) -> None:
        """Discard the entire KV cache, whose state is unknown after a failure."""
        self._lookahead = None
        self.scheduler.replace_cache(self._create_cache(self._model.network))
        if self.draft_model and self._model.draft_network:
            self.draft_model.scheduler.replace_cache(self._create_cache(self._model.draft_network))
        device.clear_buffer_cache()

    def get_statistics(self, queued_count: int) -> ModelStatistics:
        """Return a snapshot. Any thread may call it, so it iterates only over copies."""
        sequences, token_bytes = list(self.scheduler.sequences), self.runner.token_bytes
        pinned = {segment for s in sequences for segment in (s.prefix, s.segment) if segment}
        return ModelStatistics(
            loaded=True,
            queued_rows=queued_count,
            running_rows=len(sequences),
            cache_bytes=self.scheduler.cache.used * token_bytes,
            pinned_bytes=sum(segment.capacity for segment in pinned) * token_bytes,
            cache_hits=self._cache_hits,
            cache_misses=self._cache_misses,
            restarts=self._supervisor.restart_count,
        )

    def _create_scheduler(self, network: Network) -> Scheduler:
        return Scheduler(
            self._create_cache(network),
            self._settings.max_batch,
            keeps_cache=self._settings.prefix_cache,
            shares_prefixes=network.runner.is_packed,
            max_prefill_tokens=MAX_PREFILL_TOKENS if device.is_cpu() else MAX_GPU_PREFILL_TOKENS,
        )

    def _create_cache(self, network: Network) -> SegmentCache:
        cache = SegmentCache(
            self._model.cache_capacity,
            network.runner.create_kv,
            is_trimmable=network.runner.is_trimmable,
            overhead=network.segment_overhead,
        )
        if self._model.disk_cache and network is self._model.network:
            cache.restore = self._model.disk_cache.restore
        return cache

    def _admit_waiting(self, waiting: WaitingQueue) -> None:
        """Each priority has its own batch slots, so that neither waits behind the other."""
        for immediate_job in waiting.pop_immediate():
            self._admit(immediate_job)
        jobs = (sequence.job for sequence in self.scheduler.sequences)
        counts = Counter(job.priority for job in jobs if not job.skips_queue)
        for priority in PRIORITIES:
            while counts[priority] < self._settings.max_batch and (job := waiting.pop(priority)):
                if self._admit(job):
                    counts[priority] += 1

    def _admit(self, job: Job[Any]) -> bool:
        """Add the job's sequences to the scheduler, or return `False` if it has already ended."""
        if job.replies.closed:
            return False
        try:
            if isinstance(job.request, WarmUpRequest):
                return self._admit_warm_up(job)
            decoders = self._create_decoders(job)
        except BaseException as error:  # Rust's panics too: no queue has the job any more.
            # The traceback's frames would keep the prompt alive.
            job.replies.post(_to_needle_error(error).with_traceback(None))
            return False
        for decoder in decoders:
            self._decoders[decoder.sequence] = decoder
            self.scheduler.add(decoder.sequence)
        return True

    def _admit_warm_up(self, job: Job[WarmUpRequest]) -> bool:
        tokens = self.preparer.prepare_prefix(job.request)
        if not (tokens and self._settings.prefix_cache):
            job.replies.post(None)
            return False
        self.scheduler.add(SequenceState(job, tokens, len(tokens)))
        return True

    def _create_decoders(self, job: Job[Any]) -> list[ScoreDecoder] | list[TurnDecoder]:
        max_length = self._model.max_length
        if isinstance(job.request, ScoreRequest):
            return create_score_decoders(job, self.tokenizer, max_length)
        prepared = job.prepared
        if not prepared or prepared.preparer is not self.preparer:
            prepared = self.preparer.prepare(job.request)
        sequence = SequenceState(job, prepared.token_ids, prepared.prefix_length)
        request, constraints = prepared.request, prepared.constraints
        return [TurnDecoder(sequence, request, constraints, self.tokenizer, max_length)]

    def _submit_next_batch(self) -> ForwardPass | None:
        backoff_level = self._supervisor.oom_backoff_level
        self._current_batch = self.scheduler.select_active(backoff_level)  # Allocation may fail.
        batch = self.scheduler.schedule(self._current_batch, backoff_level)
        self._current_batch = [scheduled.sequence for scheduled in batch]
        entries = [
            BatchEntry(each, self._decoders[each.sequence] if each.needs_sampling else None, draft)
            for each, draft in zip(batch, self._propose_drafts(batch), strict=True)
        ]
        if not entries:
            return None
        # On a CPU, sampling a position that turns out to be rejected costs more than a wait.
        return ForwardPass(self.runner, entries, plans_drafts=self.is_pipelined)

    def _submit_lookahead(self, forward_pass: ForwardPass, *, may_prefer_drafts: bool) -> None:
        """Keep the device busy while `forward_pass` is decoded, if the next pass is predictable."""
        decoders = forward_pass.list_plain_decoders()
        if not decoders or all(decoder.is_at_last_token for decoder in decoders):
            return
        if self._supervisor.oom_backoff_level:
            return
        search_interval = max(1, len(decoders) // _DRAFT_SEARCHES_PER_PASS)
        should_search = may_prefer_drafts and self.forward_pass_count % search_interval == 0
        if should_search and self.draft_proposer and self.draft_proposer.expects_gain(decoders):
            return
        forward_pass.commit([0] * len(decoders))
        if self.scheduler.schedule_lookahead([entry.scheduled for entry in forward_pass.entries]):
            self._lookahead = forward_pass.submit_lookahead()

    def _propose_drafts(self, batch: list[ScheduledSequence]) -> list[Draft]:
        """Return a draft for each sequence of `batch`, with KV capacity reserved for it."""
        if self._supervisor.oom_backoff_level:
            return [Draft() for _ in batch]
        drafts: dict[SequenceState, Draft] = {}
        turns: list[tuple[ScheduledSequence, TurnDecoder]] = []
        for scheduled in batch:
            decoder = self._decoders[scheduled.sequence] if scheduled.needs_sampling else None
            if isinstance(decoder, TurnDecoder):
                turns.append((scheduled, decoder))
            elif decoder and self.runner.is_packed:
                drafts[scheduled.sequence] = Draft(decoder.remaining_tokens[:MAX_DRAFT_LENGTH])
        can_draft = self.runner.is_packed or (
            len(turns) == 1 and _is_cheap_to_recompute(turns[0][0])
        )
        if self.draft_proposer and turns and can_draft:
            token_count = sum(len(scheduled.tokens) for scheduled in batch)
            drafts |= self.draft_proposer.propose([turn for _, turn in turns], token_count)
        for scheduled in batch:
            if draft := drafts.get(scheduled.sequence):
                segment = scheduled.segment
                length = len(segment.tokens) + len(scheduled.tokens)
                if not self.scheduler.cache.grow(segment, length + len(draft.tokens)):
                    draft.truncate(segment.capacity - length)
        return [drafts.get(scheduled.sequence) or Draft() for scheduled in batch]

    def _count_pass(self, forward_pass: ForwardPass) -> None:
        self.forward_pass_count += 1
        for entry in forward_pass.entries:
            sequence, segment = entry.scheduled.sequence, entry.scheduled.segment
            sequence.forward_pass_count += 1
            uncached_count = max(0, sequence.prompt_length - segment.end)
            sequence.computed_token_count += min(len(entry.scheduled.tokens), uncached_count)

    def _decode(self, forward_pass: ForwardPass) -> None:
        """Decode from each sequence's logits, and keep the KV of the tokens that were accepted."""
        entries, sampler = forward_pass.entries, forward_pass.sampler
        if sampler:
            # NaN fails the entire pass, since it spreads to the sequences that share a KV pool.
            sampler.wait()
        accepted_counts = [0] * len(entries)
        errors: dict[BatchEntry, NeedleError] = {}
        for index, entry in enumerate(entries):
            try:
                if entry.decoder and sampler:
                    accepted_counts[index] = entry.decoder.advance(
                        entry.draft.tokens, sampler, entry.logit_index
                    )
            except BaseException as error:  # The decoder's state is inconsistent: no retry.
                errors[entry] = _to_needle_error(error)
        try:
            forward_pass.commit(accepted_counts)
        finally:  # A decoder that has ended must not be scheduled again after a restart.
            self._end_sequences(entries, errors)
        if self.draft_proposer:
            for entry, accepted_count in zip(entries, accepted_counts, strict=True):
                self.draft_proposer.record_acceptance(entry.draft, accepted_count)
        if self._lookahead and sampler:
            self._lookahead.verify_lookahead(sampler)
            self._drop_empty_lookahead()

    def _end_sequences(
        self, entries: list[BatchEntry], errors: dict[BatchEntry, NeedleError]
    ) -> None:
        for entry in entries:
            sequence = entry.scheduled.sequence
            if entry in errors:
                self._fail(sequence, errors[entry])
            elif entry.decoder and entry.decoder.is_finished:
                result = entry.decoder.finish()
                self._finish(sequence)
                if result:
                    sequence.job.replies.post(result)

    def _drop_empty_lookahead(self) -> None:
        if self._lookahead and not self._lookahead.entries:
            self._lookahead = None

    def _report_warm_ups(self) -> None:
        for sequence in self.scheduler.sequences.copy():
            if isinstance(sequence.job.request, WarmUpRequest) and sequence.prefix:
                cached_count = len(sequence.prefix.tokens)
                sequence.job.replies.offer(Progress("warm", cached_count, sequence.prefix_length))
                if cached_count == sequence.prefix_length:
                    self._finish(sequence)
                    sequence.job.replies.post(None)

    def _finish(self, sequence: SequenceState) -> None:
        prefix, disk_cache = sequence.prefix, self._model.disk_cache
        is_complete = prefix and prefix.tokens == prefix.prefix_token_ids
        if disk_cache and prefix and is_complete and sequence.job.request.persist_prefix:
            disk_cache.save(prefix)
        if not isinstance(sequence.job.request, ScoreRequest):
            self._cache_hits += sequence.cached_token_count
            self._cache_misses += sequence.prompt_length - sequence.cached_token_count
        self._remove(sequence)
        self._supervisor.record_completion(self.forward_pass_count)

    def _fail(self, sequence: SequenceState, error: NeedleError) -> None:
        self._remove(sequence)
        sequence.job.replies.post(error)

    def _remove(self, sequence: SequenceState) -> None:
        if self._lookahead:
            self._lookahead.roll_back(sequence)
            self._drop_empty_lookahead()
        if self.draft_model:
            self.draft_model.remove(sequence)
        self.scheduler.remove(sequence)
        self._decoders.pop(sequence, None)


def _is_cheap_to_recompute(scheduled: ScheduledSequence) -> bool:
    """Return whether to draft on a runner for which a rejected draft undoes the forward pass."""
    return not scheduled.is_prefill and len(scheduled.tokens) <= _MAX_RECOMPUTED_TOKENS


def _to_needle_error(error: BaseException) -> NeedleError:
    return error if isinstance(error, NeedleError) else ModelError(describe_error(error))
