"""Speech to text with mlx-audio's Whisper, for clips of at most 30 seconds."""

import json
import re
from pathlib import Path
from typing import Any, cast

import mlx.core as mx
import numpy as np
from mlx_audio.stt.models.whisper import Model, ModelConfig
from mlx_audio.stt.models.whisper.audio import N_SAMPLES, log_mel_spectrogram
from numpy.typing import NDArray

from needle.errors import ModelLoadError
from needle.messages import Transcript
from needle.workers.inference.loading.weights import configure_mlx

_MAX_NO_SPEECH_PROBABILITY = 0.6
_MIN_MEAN_LOGPROB = -0.5
_MAX_COMPRESSION_RATIO = 2.4  # Text that compresses better is repetitive.
_MAX_ALTERNATIVE_LOGIT_GAP = 2.0  # So an alternative is at least a seventh as likely.
_RETRY_TEMPERATURES = (0.4, 0.8)


class Whisper:
    """A `BatchModel` from 16 kHz mono clips to their transcripts."""

    batch_size = 4

    @staticmethod
    def get_item_size(clip: object) -> int:
        return 1

    def __init__(self, name: str, model_directory: Path) -> None:
        config = json.loads((model_directory / "config.json").read_bytes())
        if config.get("model_type") != "whisper" or "quantization" in config:
            raise ModelLoadError(
                f"{name} is not an unquantised Whisper model. Name one such as openai/whisper-base."
            )
        configure_mlx()
        self._model: Any = Model(ModelConfig.from_dict(config), mx.float32)
        weights = cast(dict[str, mx.array], mx.load(str(model_directory / "model.safetensors")))
        weights.pop("proj_out.weight", None)  # A copy of the token embedding.
        self._model.load_weights(list(self._model.sanitize(weights).items()))
        Model.post_load_hook(self._model, model_directory)
        # With Whisper's default for this setting, transformers logs a warning.
        self._model.get_tokenizer().hf_tokenizer.clean_up_tokenization_spaces = False
        mx.eval(self._model.parameters())

    def __call__(self, clips: list[NDArray[np.float32]]) -> list[Transcript]:
        mel_count = self._model.dims.n_mels
        spectrograms = [
            log_mel_spectrogram(cast(Any, mx.array(clip)), mel_count, N_SAMPLES - len(clip))
            for clip in clips
        ]
        results = self._decode_audio(mx.stack(spectrograms), temperature=0.0)
        return [self._finalize_transcript(result) for result in results]

    def _decode_audio(self, audio: mx.array, temperature: float) -> Any:
        """Run the encoder at most once, for both language detection and transcription."""
        language = None if self._model.is_multilingual else "en"
        return self._model.decode(
            audio, language=language, temperature=temperature, without_timestamps=True, fp16=False
        )

    def _finalize_transcript(self, result: Any) -> Transcript:
        """Discard text that Whisper hallucinated for noise, and retry text that is repetitive."""
        is_unreliable = (
            result.avg_logprob < _MIN_MEAN_LOGPROB
            or result.compression_ratio > _MAX_COMPRESSION_RATIO
        )
        if is_unreliable and result.no_speech_prob > _MAX_NO_SPEECH_PROBABILITY:
            return Transcript()
        for temperature in _RETRY_TEMPERATURES:
            if result.compression_ratio > _MAX_COMPRESSION_RATIO:
                result = self._decode_audio(result.audio_features, temperature)
        return Transcript(str(result.text), self._find_uncertain_numbers(result))

    def _find_uncertain_numbers(self, result: Any) -> tuple[str, ...]:
        """Return the numbers that have a likely alternative. It takes one pass of the decoder."""
        if not any(map(str.isdigit, result.text)):
            return ()
        tokenizer = self._model.get_tokenizer(language=result.language)
        start = [*tokenizer.sot_sequence_including_notimestamps]
        inputs = mx.array([start + result.tokens[:-1]])
        logits = np.array(self._model.logits(inputs, result.audio_features[None])[0])
        text, offsets = "", []
        for token, row in zip(result.tokens, logits[len(start) - 1 :], strict=True):
            if (piece := tokenizer.decode([token])).strip().isdigit():
                (likely_tokens,) = np.nonzero(row >= row[token] - _MAX_ALTERNATIVE_LOGIT_GAP)
                texts = {tokenizer.decode([int(each)]).strip() for each in likely_tokens}
                if any(each.isdigit() for each in texts - {piece.strip()}):
                    offsets.append(len(text) + len(piece))
            text += piece
        numbers = re.finditer(r"\d+(?:[.,]\d+)*", text)
        return tuple(n[0] for n in numbers if any(n.start() < end <= n.end() for end in offsets))
