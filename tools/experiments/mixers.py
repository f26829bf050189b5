"""Every mixer on state tracking (parity) and on associative recall (MQAR), against the size of its state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ...eval.synthetic import measure
from ...models.loading import load_model
from ...models.state import state_bytes
from ...utils.plots import Panel
from ..sweeping.search import tune
from .findings import Verdict, by_seed, line_over_seeds, with_spread
from .lab import Experiment, Figure, Findings, Lab, Run, Table

SOLVED = 0.95


class Stage(NamedTuple):
    task: str
    length: int
    steps: int
    rows: int


@dataclass(frozen=True)
class Trial:
    """A short form of the task comes first: on the full one, the loss can sit at chance for the whole budget."""

    name: str
    stages: Sequence[Stage]
    tests: Mapping[int, str]  # length -> task
    model: str  # for --set
    rates: Sequence[float]
    weight_decay: float
    mixers: Mapping[str, str]  # label -> a mixer and its options


def _mqar(pairs: int) -> str:
    return f"mqar,vocab_size=256,noise=false,pairs={pairs}"


SIGNED, SIGNED_KDA = "gated_delta, β to 2", "kda, β to 2"
# What can hold parity: a rotation, a reflection, or a step that is not linear in the state.
TRACKERS = {"mamba3", SIGNED, SIGNED_KDA, "delta_product", "slstm"}
# The claim says nothing of these. RWKV-7's eigenvalues stop at −0.455, and TTT's step is a descent.
UNDECIDED = {"rwkv7", "ttt_linear"}
PARITY = Trial(
    "parity",
    stages=[Stage("parity", 10, 1000, 64), Stage("parity", 40, 1500, 32)],
    tests=dict.fromkeys((40, 64, 128, 256), "parity"),
    model="n_layer=1 d_model=32 mlp_width=64",
    rates=(5e-3, 1e-2, 2e-2),
    weight_decay=0,
    mixers={
        "mamba3": "mamba3 d_state=16 head_dim=16",
        # A token turns the state by at most π·Δ, and parity needs half a turn.
        "mamba3/Δ near 1": "mamba3 d_state=16 head_dim=16 dt_min=0.5 dt_max=1.5 rope_fraction=1",
        SIGNED: "gated_delta key_dim=16 max_beta=2",
        "gated_delta": "gated_delta key_dim=16",
        "mamba": "mamba d_state=16",
        "mamba2": "mamba2 d_state=16 head_dim=16",
        "attention": "attention head_dim=16",
        "window": "window head_dim=16 size=16",
        "hashed_ngrams": "hashed_ngrams rows=1024",
        "delta_product": "delta_product head_dim=16",
        "slstm": "slstm head_dim=16",
        "rwkv7": "rwkv7 head_dim=16",
        SIGNED_KDA: "kda head_dim=16 max_beta=2",
        "kda": "kda head_dim=16",
        "ttt_linear": "ttt_linear head_dim=16",
        "gla": "gla head_dim=16 key_dim=16",
        "mlstm": "mlstm head_dim=16 key_dim=16",
        "short_conv": "short_conv",
    },
)
MQAR = Trial(
    "mqar",
    stages=[Stage(_mqar(4), 16, 1200, 64), Stage(_mqar(16), 64, 500, 16)],
    tests={64: _mqar(16), 128: _mqar(32)},
    model="n_layer=2 d_model=64 mlp_width=0",
    rates=(1e-3, 3e-3, 1e-2),
    weight_decay=0.1,
    mixers={
        "mamba3": "mamba3 d_state=16",
        SIGNED: "gated_delta max_beta=2",
        "gated_delta": "gated_delta",
        "gated_delta/small": "gated_delta key_dim=8 key_heads=2 value_dim=32",
        "mamba": "mamba d_state=16",
        "mamba2": "mamba2 d_state=16",
        "mamba2/small": "mamba2 d_state=4",
        "attention": "attention",
        "window": "window size=16",
        "hashed_ngrams": "hashed_ngrams rows=1024",
        **{name: name for name in ("delta_product", "slstm", "rwkv7", "kda", "ttt_linear", "short_conv")},
        "gla": "gla key_dim=32",
        "mlstm": "mlstm key_dim=32",
    },
)
TRIALS = (PARITY, MQAR)
LAYERS = tuple(dict.fromkeys(mixer.split()[0] for trial in TRIALS for mixer in trial.mixers.values()))


class Outcome(NamedTuple):
    state_bytes: int
    search: Mapping[float, float]  # rate -> mean accuracy over the tests, with the first seed
    accuracies: Mapping[int, Sequence[float]]  # length -> by seed, at the best rate


@torch.no_grad()
def score(trained: Run, tests: Sequence[tuple[int, str]], rows: int) -> dict[str, Any]:
    model = load_model(trained)
    state = model(torch.zeros(1, tests[0][0], dtype=torch.int64)).state
    accuracies = [measure(model, task, length, rows).accuracy for length, task in tests]
    return {"accuracies": accuracies, "state_bytes": state_bytes(state)}


def attempt(lab: Lab, trial: Trial, mixer: str, rate: float, seed: int) -> dict[str, Any]:
    layer, *options = mixer.split()
    name = f"{trial.name}/{'-'.join(mixer.split())}/rate-{rate:g}-seed-{seed}"
    start: dict[str, Any] = {
        "set": [f"layers={layer}", *trial.model.split(), *(f"mixers.{layer}.{o}" for o in options)]
    }
    for task, length, steps, rows in trial.stages:
        flags = dict(task=task, seq_length=length, max_steps=lab.pick(steps, smoke=2), global_batch_size=rows)
        flags |= dict(seed=seed, learning_rate=rate, weight_decay=trial.weight_decay, eval_every=0, save_every=0)
        flags |= {"min_lr_ratio": 0} if "model" in start else {"lr_schedule": "constant"}
        start = {"model": lab.train(f"{name}-at-{length}", "lm", **start, **flags, eval_tokens=rows * length)}
    return lab.measure(f"{name}-score", score, start["model"], list(trial.tests.items()), lab.pick(512, smoke=2))


def entrants(lab: Lab, trial: Trial) -> list[tuple[str, str]]:
    """The labels and mixers that `--only` leaves in this trial. If it names no task or no mixer, all run."""
    tasks, layers = ({*lab.only} & {*names} for names in ([each.name for each in TRIALS], LAYERS))
    if tasks and trial.name not in tasks:
        return []
    if layers:
        return [(label, mixer) for label, mixer in trial.mixers.items() if mixer.split()[0] in layers]
    return list(trial.mixers.items())[: lab.pick(None, smoke=2)]


def sweep(lab: Lab, trial: Trial, mixer: str) -> Outcome:
    tuned = tune(
        lambda points: [attempt(lab, trial, mixer, point.rate, point.seed) for point in points],
        lambda scores: -fmean(scores["accuracies"]),
        trial.rates[: lab.pick(None, smoke=1)],
        lab.seeds,
    )
    search = {rate: fmean(scores["accuracies"]) for rate, scores in tuned.search.items()}
    accuracies = {length: [own["accuracies"][at] for own in tuned.seeds] for at, length in enumerate(trial.tests)}
    return Outcome(tuned.seeds[0]["state_bytes"], search, accuracies)


def contest(lab: Lab, trial: Trial) -> dict[str, Outcome]:
    return {label: sweep(lab, trial, mixer) for label, mixer in entrants(lab, trial)}


def run(lab: Lab) -> Findings:
    parity, mqar = contest(lab, PARITY), contest(lab, MQAR)
    longest = {label: outcome.accuracies[max(PARITY.tests)] for label, outcome in parity.items()}
    solvers = [label for label, seeds in longest.items() if max(seeds) >= SOLVED]
    kinds, expected = set(map(_kind, solvers)) - UNDECIDED, TRACKERS & set(map(_kind, parity))
    verdict: Verdict = "held" if kinds == expected else "partly held" if kinds & expected else "did not hold"
    reason = f"At {max(PARITY.tests)} bits, a seed reaches {SOLVED:.0%} for: {'; '.join(solvers) or 'no mixer'}."
    if not set(map(_kind, parity)) - UNDECIDED:
        verdict, reason = "inconclusive", "None of the mixers that the claim is about ran on parity."
    published = {"mamba3": "100 %", SIGNED: "100 %", "mamba2": "50.5 %"}
    by_length = {label: line_over_seeds(outcome.accuracies, 100) for label, outcome in parity.items()}
    panels = [
        Panel(by_length, xlabel="length (bits)", ylabel="accuracy (%)", title="Parity", logx=True),
        _by_state(parity, max(PARITY.tests), "Parity of 256 bits"),
        _by_state(mqar, 64, "MQAR, 16 pairs in 64 tokens"),
        _by_state(mqar, 128, "MQAR, 32 pairs in 128 tokens"),
    ]
    return Findings(
        claim="Mamba-3, the sLSTM and the delta rules with β up to 2 solve parity beyond their training length, and "
        "mixers whose transitions are positive cannot.",
        verdict=verdict,
        reason=reason,
        figures=[
            Figure(f"Parity at 256, {label}", f"{figure} (best of 16 runs, trained to 160)", by_seed(longest[label]))
            for label, figure in published.items()
            if label in longest
        ],
        tables=[*_tables("Parity", parity), *_tables("MQAR, with a pair for every 4 tokens", mqar)],
        plots=[lab.plot_panels("mixers", [panel for panel in panels if panel.lines])],
        notes=[
            *(
                f"{trial.name}: {trial.model}. "
                + ", then ".join(
                    f"{s.steps:,} updates of {s.rows} rows of {s.task} at {s.length}" for s in trial.stages
                )
                + "."
                for trial in TRIALS
                if entrants(lab, trial)
            ),
            "The first seed chooses the rate by its mean over the test lengths, which flatters it. ± is the standard "
            "deviation between seeds, each scored on 512 rows. A guess scores 50 % on parity and 0.8 % on MQAR.",
            "The state is that of one row of the training length, so attention's is its cache.",
            "The published figures are Mamba-3's (arXiv 2603.15569), converted from scaled accuracy.",
        ],
    )


def _kind(label: str) -> str:
    """A label is a kind of mixer, or kind/variant."""
    return label.partition("/")[0]


def _by_state(outcomes: Mapping[str, Outcome], length: int, title: str) -> Panel:
    points: dict[str, dict[int, Sequence[float]]] = {}
    for label, outcome in outcomes.items():
        points.setdefault(_kind(label), {})[outcome.state_bytes] = outcome.accuracies[length]
    lines = {label: line_over_seeds(own, 100) for label, own in points.items()}
    return Panel(lines, xlabel="state (bytes)", ylabel="accuracy (%)", title=title, logx=True)


def _tables(title: str, outcomes: Mapping[str, Outcome]) -> list[Table]:
    if not outcomes:
        return []
    first, results, searches = next(iter(outcomes.values())), [], []
    for label, (size, search, accuracies) in outcomes.items():
        spreads = (with_spread([100 * share for share in seeds], 1) for seeds in accuracies.values())
        results.append([label, f"{size:,}", *spreads, by_seed(accuracies[max(accuracies)])])
        searches.append([label, *(f"{100 * share:.1f}" for share in search.values())])
    lengths = [f"At {length}" for length in first.accuracies]
    return [
        Table(f"{title}: accuracy in %", ["Mixer", "State, bytes", *lengths, "The last by seed"], results),
        Table(f"{title}: the first seed's mean by rate", ["Mixer", *(f"{rate:g}" for rate in first.search)], searches),
    ]


EXPERIMENT = Experiment(
    "Mixers on parity and associative recall", run, reads_text=False, parts=[*(trial.name for trial in TRIALS), *LAYERS]
)
