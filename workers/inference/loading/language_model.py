"""Loading a language model's runner and tokenizer, and sizing its KV cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from needle.errors import ModelLoadError, NeedleError, describe_error
from needle.messages import Progress
from needle.workers.inference import device
from needle.workers.inference.cache_files import create_model_key
from needle.workers.inference.decoding.costs import ForwardCostModel
from needle.workers.inference.jobs import EngineSettings
from needle.workers.inference.loading.calibration import create_calibrated_runner
from needle.workers.inference.loading.download import locate_model, require_adapter
from needle.workers.inference.loading.weights import load_weights
from needle.workers.inference.runners.base import Runner
from needle.workers.inference.runners.disk_cache import DiskCache
from needle.workers.inference.scheduling.cache import BLOCK_SIZE
from needle.workers.inference.tokenizer import Tokenizer

_MIN_CACHE_BYTES = 1 << 28


@dataclass(frozen=True, slots=True)
class Network:
    """A model's layers, ready to run. All sizes are in tokens.

    Attributes:
        costs: The time of its forward passes, if drafts are enabled.
        context_length: The limit in its configuration, if there is one.
    """

    runner: Runner
    costs: ForwardCostModel | None
    context_length: int | None

    @property
    def segment_overhead(self) -> int:
        """The size of a segment's state that does not depend on its length."""
        return self.runner.overhead_bytes // self.runner.token_bytes

    def get_max_length(self, cache_capacity: int) -> int:
        """Return the longest sequence that fits both the context and the KV cache."""
        segment_count = 2 if self.runner.is_packed else 1  # A prefix, and a conversation.
        length = max(0, cache_capacity - segment_count * self.segment_overhead - BLOCK_SIZE)
        return min(length, self.context_length or length)


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """`network` and any `draft_network` each have a KV cache of `cache_capacity` tokens."""

    name: str
    network: Network
    draft_network: Network | None
    tokenizer: Tokenizer
    disk_cache: DiskCache | None
    cache_capacity: int

    @property
    def max_length(self) -> int:
        return self.network.get_max_length(self.cache_capacity)

    @property
    def remedy(self) -> str:
        """How a user can raise `max_length`, for an error message."""
        if self.max_length == self.network.context_length:
            return "name a model with a longer context"
        return "raise the MLXModel's cache_bytes"


def load_language_model(
    name: str,
    settings: EngineSettings,
    report: Callable[[Progress], None],
    checkpoint: Callable[[], None],
) -> LoadedModel:
    """Download the model and its draft model if necessary, and load them."""

    def load_network(
        directory: Path, adapter: str | None
    ) -> tuple[Network, dict[str, Any], tuple[object, ...] | None]:
        model, config = load_weights(
            directory, adapter, allow_upcast=settings.dtype == "auto", report=report
        )
        source_directories = [directory, Path(adapter)] if adapter else [directory]
        key = create_model_key(source_directories, settings.dtype) if settings.disk_cache else None
        runner, costs = create_calibrated_runner(
            model, key, needs_costs=settings.drafts, report=report, checkpoint=checkpoint
        )
        return Network(runner, costs, _get_context_length(config)), config, key

    if settings.adapter:
        require_adapter(Path(settings.adapter))
    model_directory = locate_model(name, report)
    with _translate_errors(name, model_directory):
        network, config, model_key = load_network(model_directory, settings.adapter)
        runner = network.runner
        tokenizer = Tokenizer(model_directory, config, runner.vocabulary_size, settings.dialect)
    draft_network, token_bytes = None, runner.token_bytes
    if settings.draft_model:
        draft_directory = locate_model(settings.draft_model, report)
        with _translate_errors(settings.draft_model, draft_directory):
            _require_same_vocabulary(settings.draft_model, draft_directory, tokenizer)
            draft_network, _, _ = load_network(draft_directory, None)
        if not (runner.is_packed and draft_network.runner.is_packed):
            raise ModelLoadError(
                f"draft_model={settings.draft_model!r} cannot be used, because its architecture or "
                f"that of {name} runs on mlx-lm's own caches. Remove draft_model."
            )
        token_bytes += draft_network.runner.token_bytes
    device.clear_buffer_cache()
    cache_bytes = settings.cache_bytes or max(device.get_available_bytes() // 3, _MIN_CACHE_BYTES)
    disk_cache = None
    if model_key and settings.prefix_cache and runner.is_packed:
        disk_cache = DiskCache(model_key)
    capacity = cache_bytes // token_bytes
    return LoadedModel(name, network, draft_network, tokenizer, disk_cache, capacity)


@contextmanager
def _translate_errors(name: str, model_directory: Path) -> Iterator[None]:
    try:
        yield
    except NeedleError:
        raise
    except Exception as error:
        raise ModelLoadError(
            f"Cannot load {name} ({describe_error(error).splitlines()[0]}). If its files in "
            f"{model_directory} are damaged or truncated, delete them and download it again. "
            "Otherwise, name a model that mlx-lm supports."
        ) from None


def _require_same_vocabulary(draft_name: str, draft_directory: Path, tokenizer: Tokenizer) -> None:
    draft_tokenizer: Any = AutoTokenizer.from_pretrained(draft_directory, trust_remote_code=False)
    if draft_tokenizer.get_vocab() != tokenizer.hf_tokenizer.get_vocab():
        raise ModelLoadError(
            f"draft_model={draft_name!r} has a different vocabulary from the model. "
            "Name a smaller model of the same family."
        )


def _get_context_length(config: dict[str, Any]) -> int | None:
    config = config.get("text_config", config)
    keys = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    return next((int(config[key]) for key in keys if config.get(key)), None)
