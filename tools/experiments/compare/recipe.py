"""Search, train, measure and report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....utils.plots import Line, Panel
from ....utils.tables import number
from ...sweeping.matching import updates_for
from ...sweeping.search import Trial, tune
from ...sweeping.verdict import judge, mean_and_error
from ..findings import SEEDS, verdict_of, with_spread
from ..lab import Experiment, Findings, Lab, Run, Table
from .contenders import CONTENDERS, WINDOW
from .scores import bits_per_byte, costs
from .texts import text_path, write_texts

SEARCH_SHARE = 0.2  # of the FLOPs, for each learning rate tried
METRICS = {
    "bits": "held-out bits per byte",
    "training": "training, bytes/s",
    "decoding": "decoding, bytes/s",
    "memory": "training memory, MB",
}
Results = Mapping[str, Mapping[int, Mapping[str, Any]]]  # model -> context -> metric; bits are by seed


@dataclass(frozen=True)
class Budget:
    flops: float = 4.5e12  # of each final run
    rows: int = 8  # per update
    rates: Sequence[float] = (1e-3, 3e-3, 1e-2, 3e-2)
    contexts: Sequence[int] = (WINDOW, 1024, 4096, 16384)
    longest_timed: int = 4096  # past this, timing the attention models takes minutes
    search_blocks: int = 2
    test_blocks: int = 8
    turns: int = 3
    seeds: Sequence[int] = SEEDS  # of the final runs; the first also searches

    @property
    def block(self) -> int:
        return self.contexts[-1] + 1

    def steps(self, name: str, share: float = 1.0) -> int:
        return updates_for(share * self.flops, self.flops_per_step(name))

    def flops_per_step(self, name: str) -> float:
        return self.rows * WINDOW * CONTENDERS[name].plan().model.flops_per_token(WINDOW)


SMOKE = Budget(
    1.2e9, rows=1, rates=(1e-3, 1e-2), contexts=(WINDOW, 512), search_blocks=1, test_blocks=1, turns=1, seeds=(0,)
)


class Attempt(NamedTuple):
    stage: str
    run: Run
    bits: float  # per byte, at the training length


@dataclass(frozen=True)
class Trained:
    run: Run
    search: Mapping[float, float]  # learning rate -> bits per byte after a short run
    rate: float
    bits: Mapping[int, Sequence[float]]  # by context, then seed


def prepare(lab: Lab, budget: Budget) -> None:
    most_rows = budget.rows * (max(map(budget.steps, CONTENDERS)) + 1)
    write_texts(lab, most_rows * (WINDOW + 1), budget.block, budget.search_blocks, budget.test_blocks)
    for name, contender in CONTENDERS.items():
        folder = lab.folder / "configs" / name
        contender.plan().build().save_pretrained(folder)
        (folder / "model.safetensors").unlink()  # each script draws its own first weights


def search_and_train(lab: Lab, budget: Budget, name: str) -> Trained:
    contender = CONTENDERS[name]

    def train(stage: str, rate: float, share: float, seed: int) -> Run:
        steps = budget.steps(name, share)
        flags = {
            contender.config_flag: lab.folder / "configs" / name / "config.json",
            **contender.flags,
            "data": [text_path(lab, "train")],
            "valid_data": [text_path(lab, "search")],
            "data_format": "raw",
            "seq_length": WINDOW,
            "global_batch_size": budget.rows,
            "max_steps": steps,
            "seed": seed,
            "learning_rate": rate,
            "warmup_steps": steps // 10,
            "lr_schedule": "cosine",
            "min_lr_ratio": 0.05,
            "beta2": 0.95,
            "weight_decay": 0.05,
            "grad_clip": 1.0,
            "eval_every": 0,
            "eval_tokens": WINDOW,
            "save_every": 250,
        }
        return lab.train(stage, contender.script, **flags)

    def score(stage: str, run: Run, text: str, context: int) -> float:
        return lab.measure(stage, bits_per_byte, run, text_path(lab, text), budget.block, context)

    def attempt(trial: Trial) -> Attempt:
        if trial.is_search:
            trained = train(stage := f"{name}-{trial.rate:g}", trial.rate, SEARCH_SHARE, trial.seed)
            return Attempt(stage, trained, score(f"{stage}-bits", trained, "search", WINDOW))
        trained = train(stage := f"{name}-seed-{trial.seed}" if trial.seed else name, trial.rate, 1.0, trial.seed)
        return Attempt(stage, trained, score(f"{stage}-bits-{WINDOW}", trained, "test", WINDOW))

    tuned = tune(lambda trials: list(map(attempt, trials)), lambda own: own.bits, budget.rates, budget.seeds)
    contexts = budget.contexts if contender.plan().model.causal else [WINDOW]  # a denoiser's window is fixed
    bits = {n: [score(f"{own.stage}-bits-{n}", own.run, "test", n) for own in tuned.seeds] for n in contexts}
    return Trained(tuned.seeds[0].run, {rate: own.bits for rate, own in tuned.search.items()}, tuned.rate, bits)


def run(lab: Lab) -> Findings:
    budget = lab.pick(Budget(), smoke=SMOKE)
    prepare(lab, budget)
    trained = {name: search_and_train(lab, budget, name) for name in CONTENDERS}
    runs = {name: outcome.run for name, outcome in trained.items()}
    timed = [n for n in budget.contexts if n <= budget.longest_timed]
    spent = {n: lab.measure(f"costs-{n}", costs, runs, n, budget.turns) for n in timed}
    results = {
        name: {n: {"bits": outcome.bits.get(n), **spent.get(n, {}).get(name, {})} for n in budget.contexts}
        for name, outcome in trained.items()
    }

    longest, llama = timed[-1], trained["llama"].bits[WINDOW]
    best = min(("mamba", "mamba2"), key=lambda name: sum(trained[name].bits[WINDOW]))
    speedup = (spent[longest][best]["training"] or 0) / (spent[longest]["llama"]["training"] or math.inf)
    bits = trained[best].bits[WINDOW]
    return Findings(
        claim="At equal training FLOPs a Mamba predicts as well as a Transformer, and it is faster on long contexts.",
        verdict=verdict_of(judge(bits, llama).verdict == "better", speedup > 1),
        reason=f"{CONTENDERS[best].label} reaches {with_spread(bits)} bits per byte and Llama {with_spread(llama)}. "
        f"At {longest:,} bytes it trains at {speedup:.1f} times Llama's speed.",
        tables=[_results_table(results), _training_table(budget, trained)],
        plots=[lab.plot_panels("compare", [_panel(metric, results) for metric in METRICS])],
        notes=[
            f"Every model trains for {budget.flops:.1e} FLOPs on rows of {WINDOW} bytes from one file.",
            f"± is the standard deviation between {len(budget.seeds)} seeds, and a plot's band their standard error.",
            f"Each learning rate gets a run of {SEARCH_SHARE:.0%} of those FLOPs, judged on other held-out bytes.",
            f"Every context length scores the same {budget.test_blocks * (budget.block - 1):,} bytes. "
            f"Past {WINDOW} it tests extrapolation, since no model trained there.",
            "D3PM's figure is an upper bound. Both it and the decoding speed assume one denoising step per byte.",
            "Speed and memory are for one row in float32. Training is forward and backward, without the optimiser.",
        ],
    )


def _results_table(results: Results) -> Table:
    rows = []
    for name, by_context in results.items():
        for context, values in by_context.items():
            bound = "" if CONTENDERS[name].plan().model.causal else "≤ "
            bits = None if values["bits"] is None else bound + with_spread(values["bits"])
            if bits or "training" in values:
                rows.append([CONTENDERS[name].label, f"{context:,}", bits, *map(values.get, list(METRICS)[1:])])
    return Table("Results by context length", ["model", "context", *METRICS.values()], rows)


def _training_table(budget: Budget, trained: Mapping[str, Trained]) -> Table:
    rows = []
    for name, outcome in trained.items():
        parameters = sum(weight.numel() for weight in CONTENDERS[name].plan().model.parameters())
        steps = budget.steps(name)
        size = [
            f"{parameters:,}",
            number(steps * budget.rows * WINDOW / 1e6),
            steps * budget.flops_per_step(name) / 1e12,
        ]
        search = [f"**{bits:.3f}**" if rate == outcome.rate else f"{bits:.3f}" for rate, bits in outcome.search.items()]
        rows.append([CONTENDERS[name].label, *size, *search])
    header = ["model", "parameters", "MB read", "TFLOP", *(f"rate {rate:g}" for rate in budget.rates)]
    return Table("Sizes, and bits per byte in the learning-rate search", header, rows)


def _panel(metric: str, results: Results) -> Panel:
    lines = {}
    for name, by_context in results.items():
        contexts = [n for n, values in by_context.items() if values.get(metric) is not None]
        values = [by_context[n][metric] for n in contexts]
        columns = zip(*map(mean_and_error, values), strict=True) if metric == "bits" else [values]
        lines[CONTENDERS[name].label] = Line(contexts, *columns)
    return Panel(lines, xlabel="context (bytes)", ylabel=METRICS[metric], logx=True, logy=metric != "bits")


EXPERIMENT = Experiment("Nine models at equal training FLOPs", run)
