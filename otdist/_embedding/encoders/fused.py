"""Faster layers for frozen models, with the same results in float32."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from otdist._numerics.matmul import get_onednn_operator, supports_onednn


def freeze_model(model: Any, device: torch.device) -> Any:
    """Prepare a model for inference, in place. Never pass a user's module."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _OnednnLinear
    return model.eval().requires_grad_(False).to(device)


class _OnednnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not supports_onednn(x):
            return super().forward(x)
        return get_onednn_operator("_linear_pointwise")(x, self.weight, self.bias, "none", [], "")


class FusedConvolution(nn.Module):
    """A convolution, its batch norm and a ReLU, as one operation.

    Attributes:
        pool_options: The arguments of an average pool that precedes a 1 x 1 convolution. The two
            commute, so the pool runs second, on fewer channels.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        fused = nn.utils.fuse_conv_bn_eval(convolution.eval(), norm.eval())
        assert fused.bias is not None
        self.register_buffer("weight", fused.weight.detach().to(memory_format=torch.channels_last))
        self.register_buffer("bias", fused.bias.detach())
        self._padding: Any = list(fused.padding)
        self._stride = list(fused.stride)
        self._packed_weight: Tensor | None = None
        self.pool_options: dict[str, Any] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.pool_options is None:
            return self._convolve(x, self.bias, "relu")
        pooled = functional.avg_pool2d(self._convolve(x, None, "none"), **self.pool_options)
        return pooled.add_(self.bias[:, None, None]).relu_()

    def _convolve(self, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        if not supports_onednn(x):
            output = functional.conv2d(x, self.weight, bias, self._stride, self._padding)
            return output.relu_() if activation == "relu" else output
        geometry = self._padding, self._stride, [1, 1], 1  # No dilation, and one group.
        if self._packed_weight is None:
            pack_weight = get_onednn_operator("_reorder_convolution_weight")
            self._packed_weight = pack_weight(self.weight, *geometry, x.shape)
        convolve = get_onednn_operator("_convolution_pointwise")
        return convolve(x, self._packed_weight, bias, *geometry, activation, [], "")
