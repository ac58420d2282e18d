"""The private PyTorch symbols that acceleration needs. Without any of them it is switched off."""

from functools import cache
from pkgutil import resolve_name

import torch

from shiftbench.progress import notify

SYMBOLS = (
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_data_address",
    "torch._C:_functorch.is_legacy_batchedtensor",
    "torch._C:_get_mkldnn_enabled",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_len_torch_function_stack",
    "torch:_lazy_clone",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch.autograd.forward_ad:_current_level",
    "torch.nn.modules.module:_has_any_global_hook",
    "torch.optim.optimizer:_global_optimizer_post_hooks",
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._pytree:tree_leaves",
)
ONEDNN_SYMBOLS = (
    "torch:ops.mkldnn._convolution_pointwise.binary",
    "torch:ops.mkldnn._linear_pointwise",
    "torch:ops.mkldnn._reorder_convolution_weight",
    "torch:ops.mkldnn._reorder_linear_weight",
)
CUDA_SYMBOLS = ("torch._C:_cuda_clearCublasWorkspaces", "torch._C:_cuda_endAllocateToPool")


@cache
def has_private_api() -> bool:
    """Return whether this PyTorch has every symbol. If it does not, a notice names the first."""
    symbols = [*SYMBOLS]
    symbols += ONEDNN_SYMBOLS if torch.backends.mkldnn.is_available() else ()
    symbols += CUDA_SYMBOLS if torch.backends.cuda.is_built() else ()
    for symbol in symbols:
        try:
            resolve_name(symbol)
        except (ImportError, AttributeError):
            name = symbol.replace(":", ".")
            notify(f"Acceleration is off, because PyTorch {torch.__version__} has no {name}.")
            return False
    return True
