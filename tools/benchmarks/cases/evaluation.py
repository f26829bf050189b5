"""The memory of streaming evaluation."""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from ....models.mamba import Mamba, MambaConfig
from ....utils.tokenizer import ByteTokenizer
from .. import Figures, Setup, benchmark, run_process


@benchmark("train", lengths=(10_000_000,), smoke_length=2000, slow=True)
def streaming_memory(setup: Setup) -> Figures:
    """Peak memory of eval/perplexity.py over one long document, against one of a hundredth of its length."""
    model = Mamba(MambaConfig(d_model=64, n_layer=2, vocab_size=257))
    model.tokenizer_files = ByteTokenizer().files()
    peaks = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model.save_pretrained(folder / "model")
        for tokens in (setup.length // 100, setup.length):
            (folder / "text").write_bytes(np.random.default_rng(0).bytes(tokens))
            flags = {"model": folder / "model", "data": folder / "text", "data-format": "raw", "cache-dir": folder}
            command = [sys.executable, "-m", "longzoo.eval.perplexity", *(f"--{k}={v}" for k, v in flags.items())]
            usage = run_process([*command, f"--device={setup.device.type}"])  # no plot: it would raise both peaks
            if not re.search(rf"^ *all .* {tokens:,} +1$", usage.stdout, re.MULTILINE):
                raise RuntimeError(f"not all {tokens} tokens were scored:\n{usage.stdout}")
            peaks[tokens] = usage.peak_bytes
    shorter = peaks[setup.length // 100]
    return Figures(
        {
            f"{tokens:,} tokens": {"peak resident (MiB)": peak / 2**20, "× the shorter": peak / shorter}
            for tokens, peak in peaks.items()
        }
    )
