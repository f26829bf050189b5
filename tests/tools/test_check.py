"""`longzoo check`, as its user calls it."""

import re

import pytest
import torch

from longzoo.models.contract import CHECKS, NearMiss, mixer_model
from longzoo.models.layers import Linear, Mixer, register_mixer
from longzoo.tools import check
from longzoo.tools.checking import speed

OWN = '''
import torch
from torch import nn

from longzoo.models.layers import Mixer, register_mixer


@register_mixer("running_sum")
class RunningSum(Mixer):
    """It knows nothing of resets and padding."""

    def __init__(self, d_model, chunk=1, broken=False):
        super().__init__()
        self.proj, self.chunk, self.broken = nn.Linear(d_model, d_model), chunk, broken

    def zero_state(self, batch, device):
        return torch.zeros(batch, self.proj.in_features, device=device)

    def forward(self, x, h, context):
        ys = []
        for u in self.proj(x[..., 1:] if self.broken else x).split(self.chunk, 1):
            ys.append(h[:, None] + u.cumsum(1))
            h = h + u.sum(1)
        return torch.cat(ys, 1).to(x.dtype), h
'''


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The flags that name the mixer above. A few checks and one turn of timing stand for all."""
    monkeypatch.setattr(check, "CHECKS", ["pieces", "resets", "split_rows"])
    monkeypatch.setattr(speed, "TURNS", 1)
    (tmp_path / "running_sum.py").write_text(OWN)
    return ["--import", str(tmp_path / "running_sum.py"), "--mixer", "running_sum"]


def test_a_mixer_on_a_generated_kernel_passes_and_is_timed(capsys):
    check.main(["--mixer", "gla", "--set", "gate_rank=4", "mixers.gla.key-dim=32"])
    checks, timing = capsys.readouterr().out.split("\n\n")
    assert checks.splitlines() == [f"ok      {name}" for name in CHECKS]
    title, training, decoding = timing.splitlines()
    assert title.endswith("beside gated_delta:")
    assert re.fullmatch(r"  training step, .* ms against .* ms: [\d.]+× the time", training)
    assert re.fullmatch(r"  decoding, a token .* µs against .* µs: [\d.]+× the time", decoding)


def test_a_loop_that_calls_our_layers_is_not_taken_for_a_reference():
    class Looping(Mixer):
        def __init__(self):
            super().__init__()
            self.linear = Linear(32, 32)

        def zero_state(self, batch, device):
            return ()

        def forward(self, x, state, context):
            return torch.stack([self.linear(token) for token in x.unbind(1)], 1), state

    model = mixer_model("short_conv")
    model.blocks()[0].mixer = Looping()
    assert "has a Python loop over tokens at test_check.py" in speed.find_loop(model)


def test_failures_give_status_1_and_a_loop_over_tokens_is_named(own, capsys):
    with pytest.raises(SystemExit, match="1"):
        check.main([*own, "--d-model", "24"])
    said = capsys.readouterr().out
    assert "ok      pieces\nFAILED  resets: a document sees past" in said
    assert "skipped split_rows: context_parallel is not set" in said
    assert re.search(r"has a Python loop over tokens at running_sum.py:22, which makes \d calls .* @recurrence", said)
    assert "over chunks at running_sum.py:22" in speed.find_loop(mixer_model("running_sum", chunk=64))
    assert speed.find_loop(mixer_model("running_sum", chunk=64), is_slow=False) is None
    assert speed.find_loop(mixer_model("running_sum", chunk=4096)) is None


def test_a_mixer_that_crashes_gets_a_line_for_each_check(own, capsys):
    with pytest.raises(SystemExit, match="1"):
        check.main([*own, "--set", "broken=true"])
    said = capsys.readouterr().out
    assert "FAILED  pieces: RuntimeError at running_sum.py:21: " in said and "can't be timed" in said


@register_mixer("nearly")
class Nearly(Mixer):
    """A call of one token is off by a little: by a multiple of the type's rounding error, or by a fixed amount."""

    def __init__(self, d_model, rounding):
        super().__init__()
        self.rounding = rounding

    def zero_state(self, batch, device):
        return torch.zeros(batch, 1, device=device)

    def forward(self, x, state, context):
        error = 2000 * torch.finfo(x.dtype if self.rounding else torch.float32).eps
        return x + error * (x.shape[1] == 1), state


def test_a_near_miss_passes_only_if_it_is_rounding():
    assert check.run_check(mixer_model("nearly", rounding=True), "pieces").startswith("ok      pieces, in float64")
    with pytest.raises(NearMiss):
        check.run_check(mixer_model("nearly", rounding=False), "pieces")


def test_a_layer_that_decodes_in_python_is_told_why():
    assert speed.why_decoded_in_python(mixer_model("short_conv")) is None
    assert speed.why_decoded_in_python(mixer_model("hashed_ngrams"))


def test_the_reference_backend_is_not_blamed_on_the_mixer(monkeypatch):
    monkeypatch.setenv("LONGZOO_BACKEND", "reference")
    monkeypatch.setattr(speed, "LENGTH", 64)
    assert "an op runs its reference and not a kernel" in speed.find_loop(mixer_model("slstm"))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("head_dim", "--set takes KEY=VALUE"),
        ("mixers.kda.head_dim=8", "KEY is an option of gla"),
        ("d_model=64", "--d-model 64"),
        ("name=8", "unexpected keyword argument 'name'"),
        ("head_dim=5", "heads of 5 channels do not fill"),
    ],
)
def test_a_bad_option(words, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        check.main(["--mixer", "gla", "--set", words])
    assert complaint in capsys.readouterr().err
