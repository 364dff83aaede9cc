"""LoRA adapters, with one that mlx-lm trains on the 135M model."""

import json
import subprocess
import sys

import pytest

from needle import MLXModel, Needle
from needle.errors import ModelLoadError, ModelNotFoundError
from needle.workers.inference.loading.download import locate_model
from tests.helpers import gather
from tests.tiny import SMALL, get_engine

SYSTEM = "Be brief. " * 45  # Long enough for the disk cache.

# Runs mlx_lm.lora in float32 on OpenBLAS, because training on a CPU is otherwise too slow.
TRAINING_SCRIPT = """
import mlx.core as mx
from mlx_lm import lora
from needle.workers.inference.cpu import blas

def load(*arguments, load=lora.load, **options):
    model, tokenizer = load(*arguments, **options)
    model.set_dtype(mx.float32)
    return model, tokenizer

blas.install_openblas()
lora.load = load
lora.main()
"""


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    adapter_directory = tmp_path_factory.mktemp("lora")
    messages = [("system", "Be brief."), ("user", "Say the word."), ("assistant", "Zucchini")]
    line = json.dumps({"messages": [{"role": role, "content": text} for role, text in messages]})
    (adapter_directory / "train.jsonl").write_text(f"{line}\n")
    options = "--train --mask-prompt --iters 6 --batch-size 1 --num-layers 4 --learning-rate 1e-3"
    paths = [
        "--model",
        locate_model(SMALL, print),
        "--data",
        adapter_directory,
        "--adapter-path",
        adapter_directory,
    ]
    subprocess.run([sys.executable, "-c", TRAINING_SCRIPT, *options.split(), *paths], check=True)
    return adapter_directory


@pytest.mark.large
@pytest.mark.one_loop
async def test_an_adapter_changes_the_output_and_shares_no_cache(adapter, tmp_path):
    async def run_query(agent):
        return await agent.run("Say the word.", max_new_tokens=4)

    def create_agent(**settings):
        return Needle(
            [], system=SYSTEM, model=MLXModel(SMALL, drafts=False, **settings), clock=None
        )

    async with create_agent() as base, create_agent(adapter=adapter) as tuned:
        base_response, tuned_response = await run_query(base), await run_query(tuned)
        assert ("Zucchini" in base_response["text"], tuned_response["text"]) == (False, "Zucchini")
        assert tuned_response["usage"]["cached_tokens"] == 0
        assert [r["text"] for r in await gather(run_query, [base, tuned])] == [
            base_response["text"],
            "Zucchini",
        ]
        assert get_engine(tuned).runner.is_packed
    assert len([*(tmp_path / "cache" / "prefixes").iterdir()]) == 2


async def test_a_missing_adapter_raises_model_not_found_error(qwen, tmp_path):
    with pytest.raises(ModelNotFoundError, match=r"no adapter_config\.json in"):
        await Needle([], model=MLXModel(qwen, adapter=tmp_path)).load()


@pytest.mark.large
@pytest.mark.one_loop
async def test_an_adapter_for_another_model_raises_model_load_error(adapter, qwen):
    with pytest.raises(ModelLoadError, match="trained on this model"):
        await Needle([], model=MLXModel(qwen, adapter=adapter)).load()
