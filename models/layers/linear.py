"""The linear layer, and the test of whether a fast path may read a module's weights instead of calling it."""

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ...kernels.linear import linear


class Linear(nn.Linear):
    """`nn.Linear`, computed with the fastest matmul on this processor."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def is_plain(module: nn.Module, kind: type[nn.Module] = Linear) -> bool:
    """Whether `module` is a `kind` that nothing has hooked, wrapped or patched, as probes, adapters and sharding do."""
    return (
        type(module) is kind
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
        and not (torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)
    )
