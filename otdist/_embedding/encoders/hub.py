"""Loading of Hugging Face models, without remote code, pickles or randomly initialized weights."""

import functools
import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from otdist._embedding.encoders.encoder import PretrainedEncoder
from otdist._embedding.encoders.fused import freeze_model
from otdist._embedding.encoders.weights import ModelFiles, summarize_error
from otdist._embedding.options import EmbeddingOptions
from otdist._runtime.imports import import_extra

LOCAL_LOAD_OPTIONS = {"trust_remote_code": False, "local_files_only": True}
# By file name pattern, the entries with which a model requests its own Python code.
_CUSTOM_CODE_ENTRIES = {
    "*config.json": rb'"auto_map"',
    "modules.json": rb'"type":\s*"(?!sentence_transformers\.)',
}


class HubEncoder(PretrainedEncoder):
    """A model whose files are in the layout of a hub repository."""

    def __init__(
        self, name: str, files: ModelFiles, options: EmbeddingOptions, device: torch.device
    ) -> None:
        super().__init__(options, device)
        self._files = files
        self._set_provenance(name, files.revision, files.config_digest, **self._get_rules())

    @abstractmethod
    def _get_rules(self) -> dict[str, str]:
        """Return the ``resize`` and ``pooling`` entries of the provenance."""


def detect_modalities(files: ModelFiles) -> tuple[str, ...]:
    """Return the modalities that a model accepts, without loading it."""
    directory = files.directory
    config = b"".join(path.read_bytes() for path in directory.glob("*processor_config.json"))
    if b"sampling_rate" in config:
        return ("audio",)
    if not config:
        return ("text",)
    has_tokenizer = any(directory.glob("tokenizer*")) or any(directory.glob("vocab*"))
    return ("image", "text") if has_tokenizer else ("image",)


@contextmanager
def isolate_model_loading(files: ModelFiles, extra: str) -> Iterator[Any]:
    """Yield ``transformers`` with its logging off and the random state preserved."""
    transformers = import_extra("transformers", extra, "an hf: encoder")
    logging = transformers.logging
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False):
            yield transformers
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        cause = summarize_error(error)
        if _requests_custom_code(files.directory):
            cause = f"it requests its own code, which is never run ({cause})"
        raise ValueError(f"the model in {files.directory} cannot be loaded: {cause}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def _requests_custom_code(directory: Path) -> bool:
    return any(
        re.search(entry, path.read_bytes())
        for pattern, entry in _CUSTOM_CODE_ENTRIES.items()
        for path in directory.glob(pattern)
    )


def load_pretrained(model_class: Any, directory: Path, **options: Any) -> tuple[Any, bool]:
    """Return the model, and whether its pooler is trained. Other missing weights are an error."""
    model, report = model_class.from_pretrained(
        directory, use_safetensors=True, output_loading_info=True, **LOCAL_LOAD_OPTIONS, **options
    )
    missing = [name for name in report["missing_keys"] if "masked_spec_embed" not in name]
    if required := sorted(name for name in missing if "pooler" not in name):
        raise ValueError(f"it has no weights for {required[0]}")
    return model, not missing


@functools.lru_cache(maxsize=1)
def load_model(files: ModelFiles, modality: str, device: torch.device) -> tuple[Any, Any, bool]:
    """Return an image or audio model, its preprocessor, and whether its pooler is trained."""
    is_image = modality == "image"
    with isolate_model_loading(files, "vision" if is_image else "audio") as library:
        config = json.loads((files.directory / "config.json").read_bytes())
        is_speaker = any(name.endswith("ForXVector") for name in config.get("architectures") or ())
        model_class = library.AutoModelForAudioXVector if is_speaker else library.AutoModel
        model, has_pooler = load_pretrained(model_class, files.directory, dtype=torch.float32)
        processor_class = library.AutoImageProcessor if is_image else library.AutoFeatureExtractor
        processor = processor_class.from_pretrained(files.directory, **LOCAL_LOAD_OPTIONS)
        return freeze_model(model, device), processor, has_pooler
