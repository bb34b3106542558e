"""Inception-v3: torchvision's network, and the 2015 network of published FID values."""

import functools
import os
import pickle
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from otdist._data.validation import check_choice
from otdist._embedding.encoders.encoder import Preprocessor, PretrainedEncoder
from otdist._embedding.encoders.fused import FusedConvolution
from otdist._embedding.encoders.weights import ModelFiles, compute_revision, download_weights
from otdist._embedding.options import EmbeddingOptions
from otdist._embedding.sources.image_tensors import batch_rgb_images, to_unit_range
from otdist._runtime.errors import translate_read_errors

FEATURE_DIM = 2048
_INPUT_SIZE = 299
REPOSITORY = "timm/inception_v3.tv_in1k"
_FID_SHA256_PREFIX = "6726825d"
FID_URL = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    f"pt_inception-2015-12-05-{_FID_SHA256_PREFIX}.pth"
)


class InceptionEncoder(PretrainedEncoder):
    """The 2,048 pooled features."""

    def __init__(self, name: str, options: EmbeddingOptions, device: torch.device) -> None:
        super().__init__(options, device)
        self._is_fid, resize = name == "inception-fid", options.resize or "pytorch-fid"
        check_choice(resize, "resize", ("pytorch-fid", "clean"))
        self._path = Path(self._find_weights() if options.weights is None else options.weights)
        revision = compute_revision(self._path)
        self._set_provenance(name, revision, network=name, resize=resize, pooling="mean")

    def _find_weights(self) -> Path | str:
        if not self._is_fid:
            return ModelFiles.find(REPOSITORY).directory / "model.safetensors"
        advice = "give its path as weights= (--weights) or in OTDIST_FID_WEIGHTS"
        local_path = os.environ.get("OTDIST_FID_WEIGHTS")
        return local_path or download_weights(FID_URL, _FID_SHA256_PREFIX, advice)

    def create_preprocessor(self) -> Preprocessor:
        return functools.partial(batch_rgb_images, channels=self.options.channels)

    def _forward(self, inputs: list[Tensor], notes: Counter[str]) -> Tensor:
        network = _load_network(self._path, self.provenance["revision"], self._is_fid, self.device)
        resized = (self._resize_and_normalize(to_unit_range(batch)) for batch in inputs)
        images = torch.cat([batch.expand(-1, 3, -1, -1) for batch in resized])
        return network(images.contiguous(memory_format=torch.channels_last))

    def _resize_and_normalize(self, images: Tensor) -> Tensor:
        if self.provenance["resize"] == "pytorch-fid":
            return functional.interpolate(images, _INPUT_SIZE, mode="bilinear") * 2 - 1
        # With antialiasing, torch's bicubic filter equals PIL's.
        images = functional.interpolate(images, _INPUT_SIZE, mode="bicubic", antialias=True)
        return (images.clamp_(0, 1) * 255 - 128) / 128


@functools.lru_cache(maxsize=1)
def _load_network(path: Path, revision: str, is_fid: bool, device: torch.device) -> nn.Module:
    """Return the network with the weights in ``path``. ``revision`` keys the cache."""
    with translate_read_errors(path):
        try:
            if path.suffix == ".safetensors":
                state = load_file(path)
            else:
                state = torch.load(path, "cpu", weights_only=True)
        except (RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            raise ValueError("the file is truncated, or contains more than tensors") from error
        return _build_network(state, is_fid).to(device)


def _build_network(state: Mapping[str, Tensor], is_fid: bool) -> nn.Module:
    from torch import fx
    from torchvision.models.inception import BasicConv2d, Inception3

    with torch.device("meta"):
        model = Inception3(1008 if is_fid else 1000, aux_logits=False, init_weights=False).eval()
    try:
        state = {name: value for name, value in state.items() if not name.startswith("AuxLogits")}
        model.load_state_dict(state, assign=True)
    except (RuntimeError, AttributeError) as error:
        expected = "the FID network (1,008 classes)" if is_fid else "torchvision's Inception-v3"
        raise ValueError(f"the file does not contain the weights of {expected}") from error
    model.fc = nn.Identity()
    for name, module in list(model.named_modules()):
        if isinstance(module, BasicConv2d):
            model.set_submodule(name, FusedConvolution(module.conv, module.bn))

    class FusedTracer(fx.Tracer):
        def is_leaf_module(self, module: nn.Module, name: str) -> bool:
            return isinstance(module, FusedConvolution) or super().is_leaf_module(module, name)

    # torchvision calls its pools as functions, so they are replaced in the traced graph.
    graph = FusedTracer().trace(model)
    for pool in graph.find_nodes(op="call_function", target=functional.avg_pool2d):
        (convolution,) = pool.users
        if is_fid and convolution.target.startswith("Mixed_7c"):
            pool.target = functional.max_pool2d
        else:
            pool_options = {**pool.kwargs, "count_include_pad": not is_fid}
            model.get_submodule(convolution.target).pool_options = pool_options
            pool.replace_all_uses_with(pool.args[0])
            graph.erase_node(pool)
    return fx.GraphModule(model, graph).eval()
