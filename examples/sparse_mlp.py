"""An MLP of your own, with a loss of its own: a penalty on its activations, which makes them sparse.

    longzoo check --import examples/sparse_mlp.py --mlp sparse
    longzoo train lm --import examples/sparse_mlp.py --set mlp=sparse,experts mlp_options.penalty=0.1

The second command alternates it with a mixture of experts. metrics.jsonl then has `loss/sparsity` and `active_neurons`.
"""

from torch import nn

from longzoo.models.layers import register_mlp


@register_mlp("sparse")
class Sparse(nn.Module):
    def __init__(self, d_model: int, width: int, penalty: float = 0.01):
        super().__init__()
        self.up, self.down, self.penalty = nn.Linear(d_model, width), nn.Linear(width, d_model), penalty

    def forward(self, x, context):
        inner = self.up(x).relu()  # (batch, length, width)
        # Both take a value for each token. The trainer adds them up over windows, micro-batches and ranks.
        context.add_loss("sparsity", self.penalty * inner.mean(-1))
        context.log("active_neurons", (inner > 0).float().mean(-1))
        return self.down(inner)
