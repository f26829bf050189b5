"""--tensorboard, read back by TensorBoard itself."""

import math
import shutil

import pytest
from launch import read_metrics
from probe_recipe import run


def test_the_events_are_the_lines_of_the_metrics_with_no_step_twice(corpus, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def assert_same_lines(folder, steps):
        # Without purging, a step that was written twice is read twice.
        events = reader.EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
        lines = read_metrics(folder)
        assert {*events.Tags()["scalars"]} == {key for line in lines for key in line} - {"step"}
        assert [event.step for event in events.Scalars("loss")] == list(range(1, steps + 1))
        for key in events.Tags()["scalars"]:
            logged = [(line["step"], math.nan if line[key] is None else +line[key]) for line in lines if key in line]
            read = [(event.step, event.value) for event in events.Scalars(key)]
            assert read == [pytest.approx(point, rel=1e-6, nan_ok=True) for point in logged]

    folder = tmp_path / "run"
    flags = ["--data", corpus, "--output-dir", folder, "--save-every", 2, "--eval-every", 3, "--keep-checkpoints", 0]
    run(*flags, "--max-steps", 2)
    assert not list(folder.glob("events.*"))
    run(*flags, "--max-steps", 6, "--tensorboard", "--poison", 4)
    assert_same_lines(folder, 6)

    (folder / "events.out.tfevents.1.mine").touch()
    shutil.rmtree(folder / "checkpoints/step-00000006")  # so that the resume repeats steps, as after a crash
    run(*flags, "--max-steps", 7)
    assert_same_lines(folder, 7)
    assert (folder / "events.out.tfevents.1.mine").exists()
