"""Mixed precision, by CUDA's rules: scripts that use autocast were written for those."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gingham.engine import torch_internals
from gingham.engine.storage import DEVICE_NAME, is_ours
from gingham.torch_device.fallback import map_nested, tensors_in

_NARROW_OPS = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    convolution _convolution conv_tbc prelu linear matmul einsum mm mv bmm addmm addmv addr addbmm
    baddbmm linalg_vecdot linalg_multi_dot chain_matmul scaled_dot_product_attention
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""
_FLOAT32_OPS = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow softplus
    sum prod cumsum cumprod logsumexp softmax log_softmax norm linalg_vector_norm linalg_matrix_norm
    layer_norm native_layer_norm rms_norm group_norm cosine_similarity dist pdist cdist renorm
    nll_loss nll_loss2d poisson_nll_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss ctc_loss
    cosine_embedding_loss hinge_embedding_loss margin_ranking_loss triplet_margin_loss
    multi_margin_loss multilabel_margin_loss soft_margin_loss
    binary_cross_entropy binary_cross_entropy_with_logits
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    stft fft_fft fft_fft2 fft_fftn fft_rfft fft_rfft2 fft_rfftn
"""
_WIDEST_OPS = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)

_Choice = Callable[[list[Any]], torch.dtype]


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.dtype is not torch.float64 and is_ours(value)


def _narrow(arguments: list[Any]) -> torch.dtype:
    return torch.get_autocast_dtype(DEVICE_NAME)


def _widest(arguments: list[Any]) -> torch.dtype:
    dtypes = (x.dtype for x in tensors_in(arguments) if _is_eligible(x))
    return functools.reduce(torch.promote_types, dtypes, _narrow(arguments))


def _casting(op: Any, choose: _Choice) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = choose([*args, *kwargs.values()])
        cast = functools.partial(map_nested, lambda x: x.to(dtype) if _is_eligible(x) else x)
        torch.set_autocast_enabled(DEVICE_NAME, False)
        try:
            return op(*cast(args), **{name: cast(value) for name, value in kwargs.items()})
        finally:
            torch.set_autocast_enabled(DEVICE_NAME, True)

    return kernel


def autocast_kernels() -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Each op that autocast changes, with its kernel. In-place and `out=` forms are left alone."""
    policies: list[tuple[str, _Choice]] = [
        (_NARROW_OPS, _narrow),
        (_FLOAT32_OPS, lambda arguments: torch.float32),
        (_WIDEST_OPS, _widest),
    ]
    for names, choose in policies:
        for op in (op for name in names.split() for op in torch_internals.overloads_of(name)):
            if not torch_internals.schema(op).is_mutable:
                yield op, _casting(op, choose)
