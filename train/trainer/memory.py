"""The memory that a run needs on each rank, found without allocating any."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...kernels.runtime.backend import assuming, default_backend
from ...models.base import named_weights
from ...models.layers.mixer import active_sizes, mixer_of
from ...models.limits import MAX_LENGTH, require_memory
from ...models.plan import ModelPlan
from ...models.state import state_bytes
from ...utils.errors import UserError
from ...utils.ranks import Ranks
from ..config.settings import TrainSettings
from .engines.base import narrow_weights, prepare

MOST_OPS = 200_000  # a pass with more ops than this would take too long to count, so its memory is guessed
SMALL = 2**30  # bytes of activations. If the guess is lower, a run starts without counting them


def require_room(plan: ModelPlan, s: TrainSettings, ranks: Ranks, device: torch.device) -> None:
    """Refuse a run that is past the limits or, by our estimate, past the memory, before anything is allocated."""
    if s.row_length > MAX_LENGTH:
        raise UserError(f"rows of {s.row_length:,} tokens are over the limit, {MAX_LENGTH:,}; lower --seq-length")
    memory = estimate_memory(plan, s, ranks, count=SMALL < _guess_activations(plan, s) < 1024 * SMALL)
    memory["batches (host)"] = 16 * s.rows_per_pass * (s.accumulation_steps or 1) * s.row_length
    on_host = {name: size for name, size in memory.items() if "host" in name or device.type == "cpu"}
    remedy = "lower --micro-batch-size, --seq-length or the model's size; --dry-run shows the parts"
    require_memory(sum(on_host.values()) * ranks.local_size, "the run's tensors", remedy)
    require_memory(sum(memory.values()) - sum(on_host.values()), "the run's tensors", remedy, device)


def estimate_memory(plan: ModelPlan, s: TrainSettings, ranks: Ranks, count: bool = True) -> dict[str, float]:
    """Bytes by purpose."""
    model, shards = plan.model, s.shards(ranks)
    stage = {"ddp": 0, "fsdp": 3, "deepspeed": s.zero_stage}[s.strategy]
    whole = 4 * sum(parameter.numel() for parameter in model.parameters())
    learning = {name: 4 * x.numel() for name, x in model.named_parameters() if x.requires_grad}
    trained, optimizer = sum(learning.values()), s.optimizer
    moments = {"sgd": 0, "adafactor": 0}.get(optimizer, 2) * trained  # Adafactor's are vectors
    moments -= sum(size for name, size in learning.items() if optimizer == "muon" and model.role(name) == "matrix")
    host, counted = " (host)" if s.offload else "", _count_activations(plan, s) if count else None
    memory = {
        "weights" + (host if stage == 3 else ""): whole / (shards if stage == 3 else 1),
        "gradients" + (host if stage >= 2 else ""): trained / (shards if stage >= 2 else 1),
        "optimiser state" + host: moments / (shards if stage >= 1 else 1),
        "activations" if counted else "activations (guessed from the widths)": counted or _guess_activations(plan, s),
    }
    if model.fixed_state and (windows := s.windows) > 1:
        memory["states between windows"] = windows * state_bytes(model.zero_state(s.rows_per_pass, "meta"))
    if shared := shared_bytes(plan, s):
        held = max(shared) if s.activation_checkpointing else sum(shared)
        memory["other segments' summaries and keys"] = s.context_parallel * held
    if (
        stage == 3
    ):  # the weights outside the blocks and their gradient, and two blocks' weights and gradients in transit
        sizes = [4 * sum(x.numel() for x in narrow_weights(block, s) or block.parameters()) for block in model.blocks()]
        halved = s.strategy == "fsdp" and s.precision == "bf16-mixed"
        memory["gathered weights"] = 2 * (whole - sum(sizes)) + (3 if halved else 4) * max(sizes)
    return memory


def shared_bytes(plan: ModelPlan, s: TrainSettings) -> list[int]:
    """For each layer, what a rank gives each of its peers in one pass."""
    blocks = plan.model.blocks() if s.context_parallel > 1 else []
    itemsize = 2 if s.precision == "bf16-mixed" else 4
    return [s.rows_per_pass * mixer_of(block).shared_bytes(s.segment_length, itemsize) for block in blocks]


def _count_activations(plan: ModelPlan, s: TrainSettings) -> int | None:
    """The most that one micro-batch holds, in a forward and backward pass on tensors that have shapes and no values.

    None if the model needs the values, or has a loop over time in Python.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode

    planned = plan.model
    narrow = {x for block in planned.blocks() for x in narrow_weights(block, s)}
    blanks = {name: (x.shape, torch.bfloat16 if x in narrow else x.dtype) for name, x in named_weights(planned)}
    backend = "triton" if s.device_kind == "cuda" else default_backend("cpu")
    try:
        with assuming(backend), FakeTensorMode(), torch.enable_grad():
            model = plan.build(lambda name: torch.empty(blanks[name][0], dtype=blanks[name][1]))
            prepare(model, s, "cpu", compile=False).caches_in_training = model.fixed_state
            for parameter in model.parameters():
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
            ids = torch.zeros(s.rows_per_pass, s.segment_length, dtype=torch.int64)
            with _Peak() as peak:
                output = model(ids, targets=ids) if model.causal else model(ids, t=ids[:, 0])
                (output.loss_sum if model.causal else output.logits.float().log_softmax(-1).sum()).backward()
    except Exception:
        return None
    return int(peak.most)


class _Peak(TorchDispatchMode):
    """Follows the bytes of the tensors that are made under it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops = self.held = self.most = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops += op.namespace != "prim"
        if self.ops > MOST_OPS:
            raise TimeoutError
        if op is torch.ops.aten._local_scalar_dense.default and args[0].constant is None:
            return 0  # checks read the ids
        results = op(*args, **kwargs or {})
        for storage in _storages(results) - _storages((args, kwargs)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return results

    def _add(self, size: int) -> None:
        self.held += size
        self.most = max(self.most, self.held)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in tree_leaves(values) if isinstance(x, Tensor)}


def _guess_activations(plan: ModelPlan, s: TrainSettings) -> float:
    """Twice the outputs of the blocks' matrices."""
    model = plan.model
    matrices = {x for name, x in model.named_parameters() if x.dim() > 1 and model.role(name) == "matrix"}
    shapes = [  # (outputs, inputs), where the outputs of a token's experts count together
        [(size / x.shape[-1], x.shape[-1]) for x, size in active_sizes(block).items() if x in matrices]
        for block in model.blocks()
    ]
    blocks = list(zip(shapes, model.block_strides(), strict=True))
    widths = [2 * sum(shape[0] for shape in block) / stride for block, stride in blocks]
    if s.activation_checkpointing:  # each block's input, in float32, and one block in full
        widths = [max(widths), *(2 * block[0][1] / stride for block, stride in blocks if block)]
    return float(s.rows_per_pass * s.segment_length * (2 if s.precision == "bf16-mixed" else 4) * sum(widths))
