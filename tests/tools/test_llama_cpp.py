import pytest
import torch
from zoo import tiny

from longzoo.tools.benchmarks import Setup, relative_error
from longzoo.tools.benchmarks.causal import decoding_case


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "llama"])
def test_llama_cpp_decodes_our_weights_to_our_logits(kind):
    for package in "llama_cpp", "gguf":
        pytest.importorskip(package, reason="llama.cpp is in the peers extra")
    case = decoding_case(tiny(kind), Setup(9, torch.device("cpu"), torch.float32), "")
    ours, theirs = case.ours.prepare(), next(rival for rival in case.rivals if rival.name == "llama.cpp").prepare()
    theirs.before()
    assert relative_error(theirs.arrange(theirs.run()), ours.arrange(ours.run())) < 1e-4
