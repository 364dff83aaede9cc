"""Draft lengths from measured costs, and drafts from a second model."""

from functools import partial

import mlx.core as mx
import pytest

from needle import MLXModel, Needle
from needle.errors import ModelLoadError, UsageError
from needle.messages import SamplingParams
from needle.workers.inference.decoding.costs import ForwardCostModel
from needle.workers.inference.loading.language_model import Network
from tests import tiny
from tests.engines import create_request, generate_turns
from tests.helpers import gather
from tests.operations import create_gpu_engine, record_device_calls

COSTS = ForwardCostModel([1, 64], [1, 2])
DRAFT_COSTS = ForwardCostModel([1, 64], [0.05, 0.1])


def create_engines(kind):
    """Return a plain engine, and one whose draft model is a perturbed copy of its model."""
    model, target, draft = (tiny.create_model(tiny.create_config(kind)) for _ in range(3))
    draft.apply(lambda weight: weight * (1 + 0.06 * mx.random.normal(weight.shape)))
    draft_network = Network(create_gpu_engine(draft).runner, DRAFT_COSTS, None)
    return create_gpu_engine(model), create_gpu_engine(
        target, costs=COSTS, draft_network=draft_network
    )


@pytest.mark.parametrize(
    ("kind", "temperature"), [("qwen3", 0), ("qwen3", 1), ("gpt_oss", 0), ("lfm2", 0.5)]
)
def test_a_draft_model_saves_passes_in_a_batch_and_changes_no_token(kind, temperature):
    plain_engine, engine = create_engines(kind)
    sampling = SamplingParams(temperature=temperature, seed=3)
    requests = [create_request(query, 24, system="7" * 60, sampling=sampling) for query in "abc"]
    expected = [result.token_ids for result in generate_turns(plain_engine, requests)]
    accepted_counts, record = [], engine.draft_proposer.record_acceptance
    engine.draft_proposer.record_acceptance = lambda draft, count: (
        accepted_counts.append((count, draft.kinds.count("draft_model"))) or record(draft, count)
    )
    assert [result.token_ids for result in generate_turns(engine, requests)] == expected
    assert engine.forward_pass_count < plain_engine.forward_pass_count / 1.5
    assert any(0 < accepted < proposed for accepted, proposed in accepted_counts)
    assert not engine.draft_model.scheduler.sequences


def test_a_draft_model_waits_for_the_device_once_for_the_entire_batch():
    _, engine = create_engines("qwen3")
    propose, event_lists = engine.draft_model.propose, []

    def record_proposal(decoders, length):
        with record_device_calls() as events:
            drafts = propose(decoders, length)
        event_lists.append((len(drafts), length, events))
        return drafts

    engine.draft_model.propose = record_proposal
    generate_turns(engine, [create_request(query, 10) for query in "abc"])
    sequence_count, length, events = event_lists[1]
    assert (sequence_count, events) == (3, ["submit"] * length + ["wait"])
    assert length > 1


def test_drafts_fill_a_tile_and_stop_before_the_next():
    tiled = ForwardCostModel([1, 12, 13, 32, 33, 64], [1, 3.5, 2, 2, 4, 4])
    assert tiled.choose_draft_length([0.85**n for n in range(1, 49)], 1, 1) == 31
    assert tiled.choose_draft_length([0.85**n for n in range(1, 49)], 20, 1) == 12


def test_a_draft_has_to_repay_the_loss_of_pipelining():
    lengths = [
        ForwardCostModel([1, 64], [1, 1], pipelining_gain=gain).choose_draft_length([0.2], 1, 1)
        for gain in (0.1, 0.3)
    ]
    assert lengths == [1, 0]


def test_a_draft_model_is_used_only_as_far_as_it_repays_its_own_passes():
    lengths = [
        COSTS.choose_model_draft_length(ForwardCostModel([1, 64], [time, time]), 0.7, 1, 1, 1)
        for time in (0.01, 0.3, 0.8)
    ]
    assert lengths == [8, 3, 0]


@pytest.mark.one_loop
async def test_mlx_model_loads_a_draft_model_with_a_padded_vocabulary(qwen, tmp_path):
    draft_directory = tiny.build_model(tmp_path, vocab_size=512, num_hidden_layers=1)
    texts = []
    for settings in {"drafts": False}, {"draft_model": draft_directory}:
        async with Needle([], model=MLXModel(qwen, **settings), clock=None) as agent:
            await agent.load()
            if draft_model := tiny.get_engine(agent).draft_model:
                draft_model.costs = DRAFT_COSTS
            responses = await gather(partial(agent.run, max_new_tokens=6), "ab")
            texts.append([response["text"] for response in responses])
    assert texts[0] == texts[1]
    assert draft_model.scheduler.cache.peak > 0


@pytest.mark.one_loop
@pytest.mark.parametrize(
    ("options", "message"),
    [({"markers": ["<|other|>"]}, "different vocabulary"), ({"kind": "gemma3_text"}, "own caches")],
)
async def test_an_unsuitable_draft_model_raises_model_load_error(qwen, tmp_path, options, message):
    model = MLXModel(qwen, draft_model=tiny.build_model(tmp_path, **options))
    with pytest.raises(ModelLoadError, match=message):
        await Needle([], model=model).load()


@pytest.mark.parametrize("settings", [{"draft_model": 7}, {"draft_model": "a/b", "drafts": False}])
def test_an_invalid_draft_model_setting_raises_usage_error(settings):
    with pytest.raises(UsageError, match="draft_model"):
        MLXModel("a/c", **settings)
