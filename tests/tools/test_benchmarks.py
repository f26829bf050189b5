import ctypes
import json
import sys

import pytest
import torch

from longzoo.kernels.linear.op import native_matmul
from longzoo.tools import bench_kernels, bench_train
from longzoo.tools.benchmarks import (
    Case,
    Entrant,
    Figures,
    Setup,
    Work,
    benchmark,
    call_in_process,
    contest,
    on_default_matmul,
    run_process,
    runner,
)
from longzoo.tools.benchmarks.contest import Rules, run_case
from longzoo.tools.benchmarks.machine import Machine
from longzoo.tools.benchmarks.meters import peak_bytes
from longzoo.utils.tables import markdown_table

CPU = torch.device("cpu")
SETUP = Setup(8, CPU, torch.float32, smoke=True)
X = torch.arange(1.0, 9.0)
MB = 10**6
linux = pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")


def giving(name, results=X, **options):
    return Entrant(name, lambda: lambda: results, **options)


def contest_of(ours, *rivals, rules=None, machine=None, **fields):
    case = Case(shape="", tokens=8, ours=ours, rivals=rivals, **fields)
    rows = run_case(case, SETUP, rules or Rules(most_turns=0), machine or Machine(CPU, torch.float32, smoke=True))
    return {row.name: row for row in rows}


@pytest.mark.parametrize(
    "results", [X * 1.001, X[:4], [X, X], X * float("nan")], ids=["value", "shape", "count", "nan"]
)
def test_nothing_is_timed_when_a_rival_disagrees(results):
    rows = contest_of(giving("ours"), giving("right"), giving("off", results))
    assert [row.status for row in rows.values()] == ["ok", "ok", "wrong"]
    assert all(row.seconds is None for row in rows.values())


def test_our_own_results_are_checked():
    assert contest_of(giving("ours", X / 0))["ours"].status == "wrong"
    assert contest_of(giving("ours"), verify=lambda results: 1e-3)["ours"].status == "wrong"
    assert contest_of(giving("ours"), verify=lambda results: 1e-6)["ours"].note == ""
    assert "nothing independent" in contest_of(giving("ours"), giving("ours too", is_ours=True))["ours"].note


def test_a_rival_that_overwrites_our_buffer_is_still_caught():
    shared = X.clone()
    rows = contest_of(giving("ours", shared), Entrant("rival", lambda: lambda: shared.mul_(2)))
    assert rows["rival"].status == "wrong"


def test_every_rival_is_listed_with_the_reason_that_it_did_not_run():
    rows = contest_of(
        giving("ours"),
        giving("r missing", needs=("no_such_package",)),
        giving("r too new", needs=("torch.nn:NoSuchLoss",)),
        giving("r gpu", device="cuda"),
        giving("r slow", slow=True),
        giving("r small", max_length=7),
        giving("unchosen"),
        Entrant("r broken", lambda: 1 / 0),
        giving("r yardstick", -X, same_result=False, needs=("torch.nn:Linear",), max_length=8),
        rules=Rules(rivals=("r *",), skip_slow=True, most_turns=0),
    )
    statuses = ["ok", "absent", "absent", "absent", "skipped", "skipped", "skipped", "failed", "ok"]
    assert [row.status for row in rows.values()] == statuses
    assert all((row.seconds is not None) == (row.status == "ok") for row in rows.values())
    assert "no_such_package" in rows["r missing"].note and "ZeroDivisionError" in rows["r broken"].note


def test_turns_alternate_and_the_figures_follow_from_the_clock(monkeypatch):
    calls, durations = [], {"ours": iter([0.1, 0.9, 0.2, 0.2, 0.2]), "rival": iter([0.7, 0.6, 0.8])}

    def entrant(name):
        return Entrant(name, lambda: Work(lambda: calls.append(name) or X, before=lambda: calls.append("restore")))

    def clock(call, device, count):
        call()
        return next(durations[calls[-1]])

    monkeypatch.setattr(contest, "seconds_per_call", clock)
    machine = Machine(CPU, torch.float32, rates={"matmul": {"slow": 10.0, "fast": 100.0}, "copy": {"only": 1000.0}})
    rules = Rules(least_turns=3, seconds=1.5)
    rows = contest_of(entrant("ours"), entrant("rival"), rules=rules, machine=machine, flops=5, bytes_moved=20)
    assert (
        calls[1::2] == ["ours", "rival"] * 5 + ["ours"] * 2
    )  # the check, memory, three turns, then ours has time left
    assert set(calls[::2]) == {"restore"}
    assert (rows["ours"].seconds, rows["ours"].limit) == (0.2, "matmul")
    assert rows["ours"].share == pytest.approx(0.05 / 0.2)
    assert rows["rival"].ratio == pytest.approx(3.5)


def test_a_call_of_several_steps_is_reported_for_one(monkeypatch):
    monkeypatch.setattr(contest, "seconds_per_call", lambda *_: 2.0)
    rows = contest_of(Entrant("ours", lambda: Work(lambda: X, steps=10)), giving("rival"))
    assert (rows["ours"].seconds, rows["rival"].ratio) == (0.2, 10)


def test_the_default_matmul_rival_switches_for_its_own_calls_only(monkeypatch):
    monkeypatch.setenv("LONGZOO_MATMUL", "native")
    ours = Entrant("ours", lambda: lambda: native_matmul(X))
    (plain,) = on_default_matmul(ours, SETUP)
    assert not plain.prepare().run()
    assert ours.prepare()()


@linux
def test_peak_memory_sees_native_allocations_that_are_freed_again():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p

    def allocate(size):
        pointer = ctypes.c_void_p(libc.malloc(ctypes.c_size_t(size)))
        ctypes.memset(pointer, 1, size)
        libc.free(pointer)

    for size in (80 * MB, 20 * MB, 20 * MB, 20 * MB):  # from the second on, malloc would reuse resident pages
        assert peak_bytes(lambda size=size: allocate(size), CPU) == pytest.approx(size, abs=5 * MB)


def test_a_process_peak_is_its_own_and_not_its_parents():
    def peak(size):
        return run_process([sys.executable, "-S", "-c", f"b'x' * {size}"]).peak_bytes

    assert peak(1) < 40 * MB  # this process, with torch loaded, holds far more
    assert peak(100 * MB) == pytest.approx(110 * MB, abs=15 * MB)


def test_a_function_runs_in_a_fresh_process_and_failures_raise():
    assert call_in_process(json.dumps, [1, "two"])[0] == '[1, "two"]'
    with pytest.raises(RuntimeError, match="JSONDecodeError"):
        call_in_process(json.loads, "{")


def test_cells_stay_text():
    line = markdown_table(["name"], [["a|b\n<script>\x1b[2J"]]).splitlines()[-1]
    assert line == r"| a\|b &lt;script>\x1b[2J |"


def test_a_sweep_writes_every_length_and_fails_after_a_disagreement(tmp_path, monkeypatch):
    @benchmark("kernels", lengths=(4,), sweep=(2, 4, 8))
    def drifts(setup):
        return Case(shape="", tokens=1, ours=giving("ours"), rivals=[giving("rival", X if setup.length < 8 else X[:2])])

    @benchmark("kernels", lengths=(4,))
    def own(setup):
        return Figures({"row": {"MB": 1.5}})

    @benchmark("kernels", lengths=(4,), slow=True)
    def lengthy(setup):
        raise AssertionError("a slow benchmark runs only when named")

    monkeypatch.setattr(runner, "find_benchmarks", lambda suite: {b.name: b for b in (drifts, own, lengthy)})
    with pytest.raises(SystemExit, match=r"drifts \(rival differs"):
        bench_kernels.main(["--sweep", "--seconds", "0", "--output-dir", str(tmp_path)])
    record = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert [(r["name"], r["length"]) for r in record["results"]] == [*(("drifts", n) for n in (2, 4, 8)), ("own", 4)]
    assert [r["rows"][1]["status"] for r in record["results"][:3]] == ["ok", "ok", "wrong"]
    assert "| row | 1.50 |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "drifts.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("script", "cases"),
    [
        (bench_kernels, ["scan", "scan_short_rows", "conv", "norm", "cross_entropy", "linear_cross_entropy"]),
        (bench_kernels, ["causal_attention", "window_attention"]),
        (bench_train, ["mamba_train", "mamba_prefill", "mamba_long_prefill", "mamba_decode"]),
        (bench_train, ["int8_mamba_decode", "int8_llama_prefill"]),
    ],
    ids=["kernels", "attention", "mamba", "int8"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_cases_agree_with_their_rivals(script, cases, dtype, tmp_path):
    flags = ["--smoke", "--turns", "0", "--device", "cpu", "--dtype", dtype, "--output-dir", str(tmp_path)]
    script.main(["--cases", *cases, *flags])
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [result["name"] for result in results] == cases
    for result in results:
        assert result["rows"][0]["note"] == ""  # something independent agreed
        failed = {row["name"] for row in result["rows"] if row["status"] == "failed"}
        assert failed <= ({"transformers + mambapy"} if dtype == "bfloat16" else set())  # it mixes dtypes itself


def test_the_scan_is_checked_past_the_length_that_rivals_can_hold(tmp_path):
    flags = ["--cases", "scan_long", "--smoke", "--lengths", "1000", "--rivals", "none", "--device", "cpu"]
    bench_kernels.main([*flags, "--output-dir", str(tmp_path)])
    record = json.loads((tmp_path / "results.json").read_text())
    ours = record["results"][0]["rows"][0]
    assert 0 < ours["error"] < 1e-4 and ours["seconds"] > 0 and ours["share"] > 0
    assert all(rate > 0 for rate in record["limits"]["copy"].values())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cases", "scam"], "scam matches none of"),
        (["--lengths", "0"], "--lengths"),
        (["--turns", "-1"], "--turns"),
        (["--sweep", "--quick"], "--sweep"),
        (["--output-dir", __file__], "--output-dir"),
    ],
)
def test_mistakes_get_one_line(flags, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        bench_kernels.main(flags)
    assert stop.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
