"""Preparing text as bytes, and the cost of loading batches. A length is a size in megabytes."""

import csv
import json
import statistics
import struct
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ....utils.data import DataSettings, load_corpus
from ....utils.data.store import open_store
from ....utils.metrics import read_metrics
from ....utils.tokenizer import ByteTokenizer
from .. import Figures, Setup, benchmark, run_process
from ..process import Usage

_MB = 10**6


def _megabyte_of_text() -> str:
    """Real text with curly quotes, since pure ASCII would take the decoder's fast path."""
    ids = load_corpus(DataSettings(), ByteTokenizer(None)).read(0, _MB)[0]
    text = ByteTokenizer().decode(ids).replace("'", "’").encode()[:_MB].decode(errors="ignore")
    return text.strip("\n") + "\n"


def _write_files(folder: Path, text: str, megabytes: int) -> int:
    for index in range(megabytes):
        (folder / f"{index}.txt").write_text(text, encoding="utf-8")
    return megabytes * len(text.encode())


def _write_document(folder: Path, text: str, megabytes: int) -> int:
    with (folder / "all.txt").open("wb") as file:
        return sum(map(file.write, [text.encode()] * megabytes))


def _records(text: str) -> list[str]:
    return [text[start : start + 4000] for start in range(0, len(text), 4000)]


def _write_records(folder: Path, text: str, megabytes: int) -> int:
    lines = "".join(json.dumps({"text": record}, ensure_ascii=False) + "\n" for record in _records(text))
    with (folder / "all.jsonl").open("wb") as file:
        file.writelines([lines.encode()] * megabytes)
    return megabytes * len(text.encode())


def _write_table(folder: Path, text: str, megabytes: int) -> int:
    with (folder / "all.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["id", "text"], *enumerate(_records(text) * megabytes)])
    return megabytes * len(text.encode())


def _write_array(folder: Path, text: str, megabytes: int) -> int:
    with (folder / "all.json").open("w", encoding="utf-8") as file:
        json.dump([{"text": record} for record in _records(text)] * megabytes, file, ensure_ascii=False, indent=2)
    return megabytes * len(text.encode())


def _write_parquet(folder: Path, text: str, megabytes: int) -> int:
    import pyarrow.parquet

    table = pyarrow.concat_tables([pyarrow.table({"text": _records(text)})] * megabytes)
    pyarrow.parquet.write_table(table, folder / "all.parquet", use_dictionary=False)
    return megabytes * len(text.encode())


def _write_ids(form: str, folder: Path, text: str, megabytes: int) -> int:
    """Two bytes for each id, in documents of 100."""
    rows = np.resize(np.frombuffer(text.encode(), np.uint8).astype("<u2"), (megabytes * _MB // 200, 100))
    if form == "npy":
        np.save(folder / "all.npy", rows)
        return rows.size
    with (folder / "all.bin").open("wb") as file:
        file.write(struct.pack("<3i1012x", 20240520, 1, rows.size) if form == "llm.c" else b"")
        rows.tofile(file)
    if form == "Megatron":
        header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(rows), len(rows) + 1)
        arrays = np.full(len(rows), 100, "<i4"), 200 * np.arange(len(rows)), np.arange(len(rows) + 1)
        (folder / "all.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    return rows.size


def _prepare(write: Callable[[Path, str, int], int], megabytes: int) -> tuple[int, Usage]:
    """The whole command, from the interpreter's start until the store is on disk."""
    with tempfile.TemporaryDirectory() as scratch:
        source, store = Path(scratch, "source"), Path(scratch, "store")
        source.mkdir()
        size = write(source, _megabyte_of_text(), megabytes)
        command = [sys.executable, "-m", "longzoo.tools.prepare_data", "--data", source, "--output-dir", store]
        usage = run_process(list(map(str, command)))
        if (stored := len(open_store(store).tokens)) != size:
            raise RuntimeError(f"the store holds {stored} tokens of {size}")
    return size, usage


def _speed(write: Callable[[Path, str, int], int], megabytes: int) -> dict[str, float | str]:
    size, usage = _prepare(write, megabytes)
    return {"MB of text": size / _MB, "MB/s": size / _MB / usage.seconds, "peak MB": usage.peak_bytes / _MB}


@benchmark("train", lengths=(1000,), smoke_length=2, slow=True)
def prepare_data(setup: Setup) -> Figures:
    """Preparing text as bytes. Needs twice its size in the temporary folder."""
    forms = {"files of 1 MB": _write_files, "one document": _write_document, "JSONL, 4 kB records": _write_records}
    return Figures({name: _speed(write, setup.length) for name, write in forms.items()})


@benchmark("train", lengths=(10_000,), smoke_length=2, slow=True)
def prepare_data_tenfold(setup: Setup) -> Figures:
    """Preparing ten times as much, to show that memory stays flat."""
    return Figures({"one document": _speed(_write_document, setup.length)})


@benchmark("train", lengths=(100,), smoke_length=1, slow=True)
def prepare_formats(setup: Setup) -> Figures:
    """Each format at one size and at ten times that: time should follow the size, and memory should not."""
    forms: dict[str, Callable[[Path, str, int], int]] = {"CSV": _write_table, "JSON array": _write_array}
    forms |= {"Parquet": _write_parquet} | {f: partial(_write_ids, f) for f in ("npy", "nanoGPT", "llm.c", "Megatron")}
    rows: dict[str, dict[str, float | str]] = {}
    for name in setup.pick(tuple(forms), smoke=("Megatron",)):
        once, tenfold = (_prepare(forms[name], times * setup.length)[1] for times in (1, 10))
        rows[name] = {"CPU time, tenfold / once": tenfold.cpu_seconds / once.cpu_seconds}
        rows[name] |= {"peak MB": once.peak_bytes / _MB, "peak MB, tenfold": tenfold.peak_bytes / _MB}
    return Figures(rows)


@benchmark("train", lengths=(256,), slow=True)
def batch_loading(setup: Setup) -> Figures:
    """The share of a demo's update that goes to loading its batch. The length is in tokens."""
    rows = {}
    for script in setup.pick(("mamba_infinite", "amber"), smoke=("amber",)):
        with tempfile.TemporaryDirectory() as run:
            flags = ["--max-steps", setup.pick(20, smoke=2), "--seq-length", setup.length, "--eval-tokens", 256]
            flags += ["--device", setup.device.type, "--output-dir", run]
            run_process([sys.executable, "-m", f"longzoo.train.{script}", *map(str, flags)])
            lines = [line for line in read_metrics(Path(run)) if "data_share" in line][1:]  # the first warms up
        rows[script] = {"loading, % of an update": 100 * statistics.mean(line["data_share"] for line in lines)}
    return Figures(rows)
