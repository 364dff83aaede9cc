"""Time extraction, embeddings and transcription against the libraries that specialize in them.

python -m benchmarks.jobs DATA [embed] [audio] [extract]
"""

import asyncio
import gc
import json
import subprocess
import sys
import tempfile
import time
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

# Lazy, so that each job needs only its own baselines.
lazy import mlx.core as mx
lazy import mlx_lm
lazy from mlx_audio.stt import load as load_speech_model
lazy from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
lazy from sentence_transformers import SentenceTransformer
lazy from transformers import pipeline

from benchmarks.accuracy.data import iter_bfcl_suites
from benchmarks.workloads import LARGE_MODEL
from needle import MLXModel, Needle
from needle.testing import ScriptedModel
from needle.workers.audio import LEADING_SILENCE_SAMPLES, SAMPLE_RATE, load_clips
from needle.workers.inference.encoders.auxiliary_model import DEFAULT_EMBEDDER, DEFAULT_TRANSCRIBER
from needle.workers.inference.loading.download import locate_model


class Invoice(BaseModel):
    vendor: str
    number: str
    total: float
    paid: bool


def time_function(function, repeat_count=1):
    """Return the minimum time of `repeat_count` calls of `function`, and its last result."""
    seconds = []
    for _ in range(repeat_count):
        time.sleep(0.2)  # The previous implementation's threads may still be spin-waiting.
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def print_row(job, needle_seconds, baseline, baseline_seconds, note):
    speed_up = f"{baseline_seconds / needle_seconds:.2f}x"
    cells = job, f"{needle_seconds:.3g} s", baseline, f"{baseline_seconds:.3g} s", speed_up, note
    print(f"| {' | '.join(cells)} |", flush=True)


def load_queries(data_directory):
    return [suite.cases[0].query for suite in iter_bfcl_suites(data_directory, tuned=False)]


def compare_embedding(queries, run_async):
    agent, baseline = Needle(), SentenceTransformer(DEFAULT_EMBEDDER)
    pages = [" ".join(queries[index : index + 20]) for index in range(16)]
    for name, texts in ("1 sentence", queries[:1]), ("155 questions", queries), ("16 pages", pages):
        repeat_count = 5 if len(texts) == 1 else 2
        seconds, vectors = time_function(
            lambda texts=texts: run_async(agent.embed(texts)), repeat_count
        )
        baseline_seconds, expected = time_function(partial(baseline.encode, texts), repeat_count)
        note = f"Lowest cosine {(np.array(vectors) * expected).sum(1).min():.6f}"
        print_row(f"Embed {name}", seconds, "sentence-transformers", baseline_seconds, note)


def compare_transcription(queries, run_async):
    agent = Needle([], model=ScriptedModel(["ok"]))
    torch_whisper = pipeline("automatic-speech-recognition", DEFAULT_TRANSCRIBER)
    # With Needle's BLAS and in float32, since it is otherwise many times slower on a CPU.
    mlx_whisper = load_speech_model(locate_model(DEFAULT_TRANSCRIBER, print))
    mlx_whisper.set_dtype(mx.float32)
    mlx_whisper.dtype = mx.float32
    baselines = {
        "mlx-audio": lambda samples: mlx_whisper.generate(samples, fp16=False).text,
        "transformers": lambda samples: torch_whisper(samples, return_timestamps=True)["text"],
    }
    for index, text in enumerate([*queries[:2], " ".join(queries[2:12])]):
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            command = ["espeak-ng", "-w", file.name, "--stdin"]
            subprocess.run(command, input=text.encode(), check=True)
            clips = load_clips(file.name)
            samples = np.concatenate([clip[LEADING_SILENCE_SAMPLES:] for clip in clips])
            seconds, response = time_function(lambda: run_async(agent.run(audio=file.name)))
        for name, transcribe in baselines.items():
            baseline_seconds, transcript = time_function(partial(transcribe, samples))
            if index > 0:  # The first text is a warm-up.
                recalls = (
                    compute_word_recall(text, t) for t in (response["transcript"], transcript)
                )
                note = "Correct words: {:.0%} and {:.0%}".format(*recalls)
                job = f"Transcribe {len(samples) / SAMPLE_RATE:.0f} s"
                print_row(job, seconds, name, baseline_seconds, note)


def compute_word_recall(reference, transcript):
    expected, actual = (
        [word.strip(".,?!'\"") for word in text.lower().split()] for text in (reference, transcript)
    )
    blocks = SequenceMatcher(None, expected, actual, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / len(expected)


def compare_extraction(queries, run_async):
    template = "Invoice {} from Halden Tools comes to 412.50 euros, and is still unpaid."
    texts = {
        "a sentence": template.format("A-77"),
        "a page": " ".join([*queries[:10], template.format("B-1093"), *queries[10:20]]),
    }
    agent = Needle([], model=MLXModel(LARGE_MODEL, disk_cache=False))
    run_async(agent.extract(template.format("Z-1").replace("Halden", "Other"), Invoice))
    needle_results = {
        name: time_function(lambda text=text: run_async(agent.extract(text, Invoice)))
        for name, text in texts.items()
    }
    run_async(agent.aclose())
    gc.collect()
    model, tokenizer = mlx_lm.load(locate_model(LARGE_MODEL, print))
    model.set_dtype(mx.float32)
    schema = json.dumps(Invoice.model_json_schema())
    system = {"role": "system", "content": f"Extract from the text. Reply only with JSON: {schema}"}
    cache, prefix = make_prompt_cache(model), tokenizer.apply_chat_template([system])
    mx.eval(model(mx.array([prefix]), cache=cache))
    for name, text in texts.items():
        messages = [system, {"role": "user", "content": text}]
        suffix = tokenizer.apply_chat_template(messages, add_generation_prompt=True)[len(prefix) :]
        baseline_seconds, baseline_text = time_function(
            partial(mlx_lm.generate, model, tokenizer, suffix, prompt_cache=cache, max_tokens=80)
        )
        trim_prompt_cache(cache, cache[0].offset - len(prefix))
        seconds, invoice = needle_results[name]
        note = f"{invoice!r}; {baseline_text!r}"
        print_row(f"Extract from {name}", seconds, "mlx-lm", baseline_seconds, note)


def main(data_directory, *job_names):
    jobs = {
        "embed": compare_embedding,
        "audio": compare_transcription,
        "extract": compare_extraction,
    }
    queries = load_queries(Path(data_directory))
    with asyncio.Runner() as runner:
        for name in job_names or jobs:
            jobs[name](queries, runner.run)


if __name__ == "__main__":
    main(*sys.argv[1:])
