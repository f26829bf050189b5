"""Steps for the tests of generated recurrences, and the plainest loop that runs one."""

import math
import random

import torch
import torch.nn.functional as F


def loop(step, states, tokens, weights, reset=None, mask=None):
    """One row, head and token at a time. The state is a tuple, and so is the step's output."""
    batch, length, heads = tokens[0].shape[:3]
    outputs, finals = [], []
    for b in range(batch):
        for h in range(heads):
            state, own = tuple(x[b, h] for x in states), {name: x[h] for name, x in weights.items()}
            for t in range(length):
                real = mask is None or mask[b, t]
                if real and reset is not None and reset[b, t]:
                    state = tuple(map(torch.zeros_like, state))
                ys, after = step(tuple(x.clone() for x in state), *(x[b, t, h].clone() for x in tokens), **own)
                state = after if real else state
                outputs.append([y.double() if real else torch.zeros_like(y).double() for y in ys])
            finals.append(state)
    outputs = [torch.stack(y).unflatten(0, (batch, heads, length)).transpose(1, 2) for y in zip(*outputs, strict=True)]
    return outputs, [torch.stack(x).unflatten(0, (batch, heads)) for x in zip(*finals, strict=True)]


def assert_equals_loop(recurrence, shapes, backend, batch=2, length=35, heads=2, device="cpu", flagged=True):
    """Outputs, last states and every gradient are within 1e-4 of those of `loop` in float64.

    `shapes` has a head's shapes: a list for the states, a list for the tokens and a dict for the weights.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    states, tokens = [draw(batch, heads, *x) for x in shapes[0]], [draw(batch, length, heads, *x) for x in shapes[1]]
    weights = {name: draw(heads, *shape) for name, shape in shapes[2].items()}
    flags = {"reset": draw(batch, length) > 1.5, "mask": draw(batch, length) > -1} if flagged else {}
    results, upstream = [], []
    for exact in (True, False):
        leaves = [
            (x.double() if exact else x.to(device)).requires_grad_() for x in (*states, *tokens, *weights.values())
        ]
        ends = len(states), len(states) + len(tokens)
        groups = leaves[: ends[0]], leaves[ends[0] : ends[1]], dict(zip(weights, leaves[ends[1] :], strict=True))
        if exact:
            outputs, finals = loop(recurrence.step, *groups, **flags)
            upstream = [draw(*x.shape) for x in (*outputs, *finals)]
        else:
            outputs, finals = recurrence.run(*groups, **{k: x.to(device) for k, x in flags.items()}, backend=backend)
        total = sum((x * dx.to(x)).sum() for x, dx in zip((*outputs, *finals), upstream, strict=True))
        gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
        results.append([x.detach().cpu().double() for x in (*outputs, *finals, *gradients)])
    for place, (expected, actual) in enumerate(zip(*results, strict=True)):
        assert actual.shape == expected.shape
        error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1e-3)
        assert error < 1e-4, f"result {place} is off by {error:.1e}"


def written_in_place(x):
    y = torch.zeros(2, *x.shape, dtype=x.dtype)
    y[0] = x
    y[1, ..., 1:] += x[..., :-1]
    y *= 0.5
    return y.sum(0)


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sign())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda ctx, gradient: 0.5 * gradient)


# These act on each element alone.
ELEMENTWISE = {
    "tanh": torch.tanh, "sigmoid": torch.sigmoid, "relu": F.relu, "silu": F.silu, "gelu": F.gelu, "elu": F.elu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "softplus": F.softplus, "mish": F.mish, "selu": F.selu,
    "sharp_softplus": lambda x: F.softplus(x, beta=3), "logsigmoid": F.logsigmoid, "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh, "hardswish": F.hardswish, "hardsigmoid": F.hardsigmoid, "softsign": F.softsign,
    "relu6": F.relu6, "sin": lambda x: (9 * x).sin() / 9, "cos": torch.cos, "tan": lambda x: x.tanh().tan(),
    "erf": torch.erf, "erfc": torch.erfc, "atan": torch.atan, "abs": torch.abs, "neg": torch.neg,
    "exp": lambda x: (-x * x).exp(), "exp2": lambda x: x.tanh().exp2(), "expm1": lambda x: x.tanh().expm1(),
    "log": lambda x: (x * x + 0.1).log(), "log1p": lambda x: x.square().log1p(), "log2": lambda x: (x * x + 1).log2(),
    "sqrt": lambda x: (x * x + 0.5).sqrt(), "rsqrt": lambda x: (x * x + 1).rsqrt(), "cube": lambda x: x.tanh() ** 3,
    "reciprocal": lambda x: 1 / (2 + x * x), "power": lambda x: (1 + x.abs()) ** -0.7,
    "of_two": lambda x: 2 ** x.tanh(), "asin": lambda x: (x.tanh() / 2).asin(), "acos": lambda x: (x.tanh() / 2).acos(),
    "asinh": torch.asinh, "acosh": lambda x: (2 + x * x).acosh(), "softshrink": F.softshrink,
    "log10": lambda x: (x * x + 1).log10(),
    "sinh": lambda x: x.tanh().sinh(), "cosh": lambda x: x.tanh().cosh(), "atanh": lambda x: (x.tanh() / 2).atanh(),
    "clamp": lambda x: x.clamp(-0.5, 0.7), "clamp_min": lambda x: x.clamp(min=0), "rsub": lambda x: 1 - x,
    "detach": lambda x: x * x.detach().sigmoid(), "custom": lambda x: x * StraightThrough.apply(x),
    "masked_fill": lambda x: x.masked_fill(x < 0, 0), "nan_to_num": torch.nan_to_num,
    "logic": lambda x: torch.where(((x > 0) & (x < 9)) | ~(x > -9), x, x * 0.3),
    "logit": lambda x: (0.1 + 0.8 * x.sigmoid()).logit(), "in_place": lambda x: (x + 1).mul_(0.5).tanh_(),
}  # fmt: skip
# These keep the shape of a vector or a matrix.
MIXING = {
    "softmax": lambda x: x.softmax(-1), "softmax0": lambda x: x.softmax(0), "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1), "normalize": lambda x: F.normalize(x + 3, dim=-1),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=0.1), "norm": lambda x: x / (1 + x.norm()),
    "norm1": lambda x: x / (1 + x.norm(1, -1, keepdim=True)), "centred": lambda x: x - x.mean(0),
    "amax": lambda x: x - x.amax(-1, keepdim=True), "amin": lambda x: x - x.amin(0), "max": lambda x: x - x.max(),
    "max_dim": lambda x: x - x.max(0).values, "min_dim": lambda x: x - x.min(-1, keepdim=True)[0],
    "var": lambda x: x / (1 + x.var(-1, keepdim=True)), "std": lambda x: x / (1 + x.std()),
    "logsumexp": lambda x: x - x.logsumexp(0), "cumsum": lambda x: x.cumsum(-1) / len(x), "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, -1), "cat": lambda x: torch.cat((x[1:], -x[:1])), "select": lambda x: x * x[0].tanh(),
    "pad": lambda x: F.pad(x[..., 1:], (0, 1), value=0.5), "stack": lambda x: torch.stack((x, x.tanh())).mean(0),
    "stride": lambda x: torch.cat((x[..., ::2], x[..., 1::2]), -1), "flatten": lambda x: x.flatten().flip(0).view_as(x),
    "arange": lambda x: x * torch.arange(x.shape[-1]).cos(), "in_place_view": written_in_place,
    "index": lambda x: x[torch.arange(len(x)).roll(2)], "glu": lambda x: F.glu(torch.cat((x, x + 1), -1)),
    "repeated_index": lambda x: x[torch.arange(len(x)) // 2],
    "constant": lambda x: x * torch.tensor(0.3) + x.new_ones(x.shape[-1]),
}  # fmt: skip
BINARY = {
    "add": torch.add, "sub": lambda a, b: torch.sub(a, b, alpha=0.5), "mul": lambda a, b: a * b.tanh(),
    "div": lambda a, b: a / (1 + b * b), "maximum": torch.maximum, "minimum": torch.minimum,
    "where": lambda a, b: torch.where(a > b, a, 0.5 * (a + b)), "lerp": lambda a, b: torch.lerp(a, b, b.sigmoid()),
    "logaddexp": torch.logaddexp, "addcmul": lambda a, b: torch.addcmul(a, a.tanh(), b, value=0.5),
    "hypot": lambda a, b: torch.hypot(a, 1 + b.abs()), "atan2": lambda a, b: torch.atan2(1 + a.abs(), b),
    "fmax": torch.fmax, "fmin": torch.fmin, "pow": lambda a, b: (0.5 + a.sigmoid()) ** b.tanh(),
}  # fmt: skip


def random_step(seed):
    """A step of a dozen random ops, and its shapes. With an even seed, nothing mixes the columns of its matrices."""
    rng = random.Random(seed)
    columns_apart = seed % 2 == 0
    K, V = rng.choice([3, 5, 16, 19]), rng.choice([32, 48] if columns_apart else [4, 16, 21])
    states, tokens = [(K, V), *rng.sample([(K,), (V,), ()], rng.randint(0, 2))], [(K,), (V,), (), (K,)]
    weights = {"A": (K, V), "R": (K, K), "W": (V, V), "b": ()}
    kinds = [{(K, V): "KV", (): ""}.get(shape, "K" if shape == (K,) else "V") for shape in (*states, *tokens)]
    if K == V:
        kinds[len(states) + 1] = "V"
    kinds, program = [*kinds, "KV", "KK", "VV", ""], []

    def pick(kind):
        return rng.choice([i for i, own in enumerate(kinds) if own == kind][-3:])

    def add(kind, function, *operands):
        program.append((function, operands))
        kinds.append(kind)
        return len(kinds) - 1

    products = [
        ("KV", torch.outer, "K", "V"), ("V", lambda k, S: k @ S / K, "K", "KV"), ("V", lambda S: S.mean(0), "KV"),
        ("KV", lambda k, S: k[:, None].tanh() * S, "K", "KV"), ("KV", lambda R, S: R @ S / K, "KK", "KV"),
        ("V", lambda S, k: torch.einsum("kv,k->v", S, k) / K, "KV", "K"), ("", lambda a, b: a @ b / K, "K", "K"),
        ("KV", lambda S: S.softmax(0), "KV"), ("V", lambda S: S.T.amax(1), "KV"),
    ]  # fmt: skip
    if not columns_apart:
        products += [
            ("K", lambda S, v: S @ v / V, "KV", "V"), ("KV", lambda S, W: S @ W / V, "KV", "VV"),
            ("V", lambda v, W: F.linear(v, W) / V, "V", "VV"), ("", torch.mean, "KV"),
            ("KK", lambda a, b: (a @ b.T / V).tril(), "KV", "KV"),
        ]  # fmt: skip
    for _ in range(14):
        kind, draw = rng.choice(["KV", "KV", "K", "V"]), rng.random()
        if draw < 0.35:
            kind, function, *operands = rng.choice(products)
            add(kind, function, *map(pick, operands))
        elif draw < 0.65:
            other = rng.choice([kind, kind, "", "V" if kind == "KV" else kind])
            add(kind, rng.choice(list(BINARY.values())), pick(kind), pick(other))
        else:
            choices = MIXING if draw > 0.85 and (kind == "K" or not columns_apart) else ELEMENTWISE
            add(kind, rng.choice(list(choices.values())), pick(kind))
    updates, outputs = [pick(kind) for kind in kinds[: len(states)]], [pick("V"), pick("K"), len(kinds) - 1]

    def step(state, *token, **weight):
        values = [*state, *token, *weight.values()]
        for function, operands in program:
            values.append(function(*(values[i] for i in operands)))
        after = tuple(0.6 * old + values[i].tanh() / math.e for old, i in zip(state, updates, strict=True))
        return (*(values[i] for i in outputs), token[0] @ after[0]), after

    return step, (states, tokens, weights)


def applying(functions):
    """A step that applies each function to a vector and to a matrix, and its shapes."""

    def step(state, x, y):
        (S,) = state
        S = 0.5 * S + y
        return tuple(f(z) if name not in BINARY else f(z, x + 0.1) for name, f in functions.items() for z in (x, S)), (
            S,
        )

    return step, ([(5, 18)], [(18,), (5, 18)], {})
