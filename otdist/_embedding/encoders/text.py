"""Text models from Hugging Face, batched by length."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from otdist._embedding.encoders import hub
from otdist._embedding.encoders.encoder import Preprocessor
from otdist._embedding.encoders.fused import freeze_model
from otdist._embedding.encoders.weights import ModelFiles, list_module_directories
from otdist._runtime.imports import import_extra

# A batch's activations should stay in a CPU's cache, and should occupy every core of a GPU.
_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 32_768}
# Sorting this many batches together gives each batch texts of similar length, and little padding.
_BATCHES_PER_CHUNK = 32


def as_string_list(items: Any, notes: Counter[str]) -> list[str]:
    for item in items:
        if not isinstance(item, str):
            raise ValueError(f"a text encoder requires strings, not {item!r:.60}")
    return list(items)


class TextEncoder(hub.HubEncoder):
    """A sentence-transformers model's pooling, or the mean over tokens for any other model."""

    default_batch_size = 64  # Sets only chunk_size: by default, batches have a token budget.

    def _get_rules(self) -> dict[str, str]:
        return {"pooling": "own" if (self._files.directory / "modules.json").exists() else "mean"}

    @property
    def chunk_size(self) -> int:
        return _BATCHES_PER_CHUNK * super().chunk_size

    def create_preprocessor(self) -> Preprocessor:
        return as_string_list

    def _forward(self, inputs: list[str], notes: Counter[str]) -> Tensor:
        model = _load_text_model(self._files, self.device)
        prompt, max_length = model.prompts.get(model.default_prompt_name), model.max_seq_length
        texts = list(dict.fromkeys(inputs))
        prompted = [(prompt or "") + text for text in texts]
        tokens = model.tokenizer(prompted, truncation=True, max_length=max_length + 1)["input_ids"]
        lengths = dict(zip(texts, map(len, tokens), strict=True))
        notes["truncated"] += sum(lengths[text] > max_length for text in inputs)
        notes["empty"] += sum(not text.strip() for text in inputs)
        texts.sort(key=lambda text: -lengths[text])
        features = []
        for row_slice in self._split_batches([min(lengths[text], max_length) for text in texts]):
            batch = {
                key: value.to(self.device) if isinstance(value, Tensor) else value
                for key, value in model.preprocess(texts[row_slice], prompt=prompt).items()
            }
            features.append(model(batch)["sentence_embedding"])
        row_indices = {text: row for row, text in enumerate(texts)}
        return torch.cat(features)[[row_indices[text] for text in inputs]]

    def _split_batches(self, lengths: list[int]) -> Iterator[slice]:
        """Split texts of descending ``lengths`` into batches within the token budget."""
        start, budget = 0, _TOKENS_PER_BATCH[self.device.type]
        while start < len(lengths):
            row_count = self.options.batch_size or max(budget // max(lengths[start], 1), 1)
            yield slice(start, start + row_count)
            start += row_count


@functools.lru_cache(maxsize=1)
def _load_text_model(files: ModelFiles, device: torch.device) -> Any:
    with hub.isolate_model_loading(files, "text"):
        library = import_extra("sentence_transformers", "text", "a text encoder")
        options = {"use_safetensors": True, "dtype": torch.float32}
        model = library.SentenceTransformer(
            str(files.directory), device="cpu", model_kwargs=options, **hub.LOCAL_LOAD_OPTIONS
        )
        if (network := model.transformers_model) is not None:
            # Load it again, because sentence-transformers does not report missing weights.
            directory = list_module_directories(files.directory)[0]
            hub.load_pretrained(type(network), directory, config=network.config, dtype="auto")
            if len(model.tokenizer) <= len(model.tokenizer.all_special_tokens):
                raise ValueError("it has no vocabulary")
    if model.tokenizer.pad_token is None:
        model.tokenizer.pad_token = model.tokenizer.eos_token
    return freeze_model(model, device)
