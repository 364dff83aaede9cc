"""An engine that is stepped in the calling thread, on a model that is already in memory."""

import functools
import tempfile
from pathlib import Path

from needle.messages import GenerationRequest, GenerationResult, Query
from needle.workers.inference.engine import Engine
from needle.workers.inference.jobs import EngineSettings, Job
from needle.workers.inference.loading.language_model import LoadedModel, Network
from needle.workers.inference.runners.packed import PackedRunner
from needle.workers.inference.scheduling.waiting_queue import WaitingQueue
from needle.workers.inference.timing import Calibration
from needle.workers.inference.tokenizer import Tokenizer
from tests import tiny


class ReplyList(list):
    """Takes the place of a job's reply channel."""

    closed = False
    post = offer = list.append


def create_runner(model):
    return PackedRunner(model, Calibration(), lambda: None)


@functools.cache
def create_tokenizer(vocabulary_size):
    with tempfile.TemporaryDirectory() as directory:
        eos_token_id = tiny.write_tokenizer(Path(directory)).token_to_id("<|im_end|>")
        return Tokenizer(Path(directory), {"eos_token_id": eos_token_id}, vocabulary_size, None)


def create_engine(runner, *, costs=None, draft_network=None, cache_capacity=100_000):
    """Without `costs`, the engine proposes no drafts."""
    settings = EngineSettings(
        cache_bytes=None,
        prefix_cache=True,
        disk_cache=False,
        drafts=costs is not None,
        max_batch=32,
        dtype="stored",
        idle_unload=None,
        adapter=None,
        dialect=None,
        draft_model=None,
    )
    network, tokenizer = Network(runner, costs, None), create_tokenizer(runner.vocabulary_size)
    model = LoadedModel("random", network, draft_network, tokenizer, None, cache_capacity)
    return Engine(model, settings)


def create_request(query, max_new_tokens, *, system=None, **options):
    return GenerationRequest(system, (), (Query(query),), max_new_tokens, **options)


def submit_requests(requests):
    """Return a waiting queue with a job for each request, and those jobs."""
    waiting, jobs = WaitingQueue(), [Job(request, ReplyList()) for request in requests]
    for job in jobs:
        waiting.add(job)
    return waiting, jobs


def generate_turns(engine, requests, after_step=lambda: None):
    """Step `engine` until every request has ended, and return their results."""
    waiting, jobs = submit_requests(requests)
    while waiting or engine.is_busy:
        engine.step(waiting)
        after_step()
    results = [job.replies[-1] for job in jobs]
    assert all(isinstance(result, GenerationResult) for result in results), results
    return results
