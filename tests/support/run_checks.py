"""Comparing run folders."""

import pytest
import torch
from launch import read_metrics, updates
from safetensors.torch import load_file

PROBE = "tests/support/probe_recipe.py"


def assert_identical(folder, expected):
    """The same updates, each once, and the same final weights, bit for bit."""
    assert updates(folder, "step", "loss", "grad_norm", "lr", "tokens") == updates(
        expected, "step", "loss", "grad_norm", "lr", "tokens"
    )
    assert (folder / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


def assert_alike(folder, expected):
    """The same run but for rounding: losses, gradient norms, the last validation and weights within 1e-4."""
    keys = ("step", "loss", "grad_norm", "tokens")
    for line, wanted in zip(updates(folder, *keys), updates(expected, *keys), strict=True):
        assert line == (wanted if None in wanted else pytest.approx(wanted, rel=1e-4))  # None: a skipped step
    assert read_metrics(folder)[-1] == pytest.approx(read_metrics(expected)[-1], rel=1e-4)
    weights = load_file(folder / "model.safetensors")
    torch.testing.assert_close(weights, load_file(expected / "model.safetensors"), rtol=1e-4, atol=1e-4)


def refusal(capsys, main, *args):
    """What a script says when it ends with status 2, which must be one or two lines."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(*args)
    assert stop.value.code == 2
    message = capsys.readouterr().err.rpartition("error: ")[2]
    assert 1 <= len(message.splitlines()) <= 2
    return message
