"""Nothing that we call is missing from the old releases that GPU machines tend to have."""

import lzma
import os
import subprocess
import sys

import pytest
import torch
import torch_api
from launch import ROOT, releases


def test_torch_2_11_has_every_name_and_keyword_that_we_use():
    version, *newer = lzma.decompress(torch_api.RECORD.read_bytes()).decode().split()
    if not torch.__version__.startswith(version):
        pytest.skip(f"the record compares torch {version} with 2.11; tests/support/torch_api.py renews it")
    files = [*ROOT.glob("*.py"), *(file for file in ROOT.glob("[!.]*/**/*.py") if "tests" not in file.parts[-4:])]
    found = {(file.name, name) for file in files for name in {*torch_api.used(file.read_text())} & {*newer}}
    # A rival in a benchmark, which is listed as absent there.
    rival = {"linear_cross_entropy", "linear_cross_entropy(options)", "LinearCrossEntropyOptions"}
    assert found == {("cross_entropy.py", name) for name in rival}


def test_what_calls_transformers_works_with_5_17():
    env = os.environ | releases("oldest") | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the newer hub has one
    program = "import sys, pytest, transformers as t; assert t.__version__ < '5.18'; sys.exit(pytest.main())"
    files = ["tests/test_notebook.py", "tests/utils/test_tokenizer.py", "tests/test_examples.py"]
    chosen = ["-k", "patched_transformers or test_tokenizer or chat_rows"]
    result = subprocess.run([sys.executable, "-c", program, *files, *chosen], cwd=ROOT, env=env, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()
