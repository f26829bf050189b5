"""Preparing text as bytes, and the cost of loading batches. A length is a size in megabytes."""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ....utils.data import DataSettings, load_corpus
from ....utils.data.store import open_store
from ....utils.metrics import read_metrics
from ....utils.tokenizer import ByteTokenizer
from .. import Figures, Setup, benchmark, run_process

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


def _write_records(folder: Path, text: str, megabytes: int) -> int:
    records = ({"text": text[start : start + 4000]} for start in range(0, len(text), 4000))
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    with (folder / "all.jsonl").open("wb") as file:
        file.writelines([lines.encode()] * megabytes)
    return megabytes * len(text.encode())


def _prepare(write: Callable[[Path, str, int], int], megabytes: int) -> dict[str, float | str]:
    """The whole command, from the interpreter's start until the store is on disk."""
    with tempfile.TemporaryDirectory() as scratch:
        source, store = Path(scratch, "source"), Path(scratch, "store")
        source.mkdir()
        size = write(source, _megabyte_of_text(), megabytes)
        command = [sys.executable, "-m", "longzoo.tools.prepare_data", "--data", source, "--output-dir", store]
        usage = run_process(list(map(str, command)))
        if (stored := len(open_store(store).tokens)) != size:
            raise RuntimeError(f"the store holds {stored} bytes of {size}")
    return {"MB of text": size / _MB, "MB/s": size / _MB / usage.seconds, "peak MB": usage.peak_bytes / _MB}


@benchmark("train", lengths=(1000,), smoke_length=2, slow=True)
def prepare_data(setup: Setup) -> Figures:
    """Preparing text as bytes. Needs twice its size in the temporary folder."""
    forms = {"files of 1 MB": _write_files, "one document": _write_document, "JSONL, 4 kB records": _write_records}
    return Figures({name: _prepare(write, setup.length) for name, write in forms.items()})


@benchmark("train", lengths=(10_000,), smoke_length=2, slow=True)
def prepare_data_tenfold(setup: Setup) -> Figures:
    """Preparing ten times as much, to show that memory stays flat."""
    return Figures({"one document": _prepare(_write_document, setup.length)})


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
