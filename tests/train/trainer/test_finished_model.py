"""Finished runs of release 0.1.0, whose ledgers do not cover their whole models."""

import tarfile

import pytest
from launch import ROOT
from safetensors.torch import load_file, save_file

from longzoo.train.trainer.finished_model import refuse_changed_model


def test_a_changed_model_is_told_from_the_one_that_the_run_wrote(tmp_path):
    with tarfile.open(ROOT / "tests/formats/v1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    runs = list((tmp_path / "finished").iterdir())
    assert runs
    for run in runs:
        refuse_changed_model(run)
        weights = {name: weight.clone() for name, weight in load_file(run / "model.safetensors").items()}
        weights[max(weights)].view(-1)[-1] += 1e-3
        save_file(weights, run / "model.safetensors")
        with pytest.raises(FileExistsError, match="has been changed since this run wrote it"):
            refuse_changed_model(run)
