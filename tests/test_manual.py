"""The manual's code runs, and its links lead somewhere."""

import io
import json
import re
import shlex
import subprocess
import sys
import warnings

import pytest
from corpora import train_tokenizer
from launch import ROOT, updates

from longzoo import fit, load_model
from longzoo.__main__ import main
from longzoo.kernels.runtime import FallbackWarning
from longzoo.utils.data.chat import CHATML
from longzoo.utils.tokenizer import load_tokenizer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_a_part_of_ones_own_combines_with_the_rest(tmp_path):
    [script] = blocks("docs/architecture.md", "python")
    (tmp_path / "shuffled.py").write_text(script)
    flags = "--model mamba-tiny --set d_model=16 n_layer=1 --seq-length 16 --bptt-windows 2 --initial-state noise "
    flags += "--max-steps 60 --warmup-steps 2 --learning-rate 0.03 --strategy fsdp --eval-tokens 256 --sample-tokens 0"
    subprocess.run([sys.executable, "shuffled.py", *flags.split()], cwd=tmp_path, capture_output=True, check=True)
    losses = updates(tmp_path / "runs/shuffled-demo", "loss")
    assert losses[-1][0] < 0.7 * losses[0][0]


def test_the_code_on_losses(tmp_path):
    exec("\n".join(blocks("docs/your-loss.md", "python")), found := {"__name__": __name__})
    options = dict(task="parity", set=["d_model=32"], seq_length=8, max_steps=1, eval_tokens=8)
    runs = [
        fit(script=script, output_dir=tmp_path / str(n), **options)
        for n, script in enumerate(["lm", found["Smoothed"]])
    ]
    flags = "--task parity --set d_model=32 --seq-length 8 --max-steps 1 --eval-tokens 8 --smoothing 0 --output-dir"
    subprocess.run([sys.executable, ROOT / "examples/label_smoothing.py", *flags.split(), tmp_path / "2"], check=True)
    [(plain,)], [(smoothed,)], [(by_zero,)] = (updates(tmp_path / str(n), "loss") for n in range(len(runs) + 1))
    assert by_zero == pytest.approx(plain, rel=1e-5) != smoothed
    assert found["Settings"]().momentum == 0.9


def test_the_code_on_models():
    for code, is_fixed in zip(blocks("docs/models.md", "python"), (True, False), strict=True):
        exec(code, found := {})
        assert found["model"].fixed_state == is_fixed


def test_the_code_on_mlps():
    exec("\n".join(blocks("docs/your-block.md", "python")), {})
    assert load_model("hybrid-tiny", mlp="bounded").flops_estimated


@pytest.mark.parametrize("page", ["your-layer", "recurrences"])
def test_the_code_on_layers(page):
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        exec("\n".join(blocks(f"docs/{page}.md", "python")), found := {})
    assert "linear_attention" in found


def test_the_readme_opens_with_a_whole_layer():
    layer = (ROOT / "examples/kda.py").read_text()
    assert blocks("README.md", "python")[0] == layer and len(layer.splitlines()) < 30


# Added to the manual's commands, so that each takes seconds.
SHORTER = {
    "train mamba-infinite": "--max-steps 2 --eval-tokens 256 --eval-windows 2 --sample-tokens 4",
    "train lm": "--max-steps 2 --global-batch-size 2 --eval-tokens 256",
    "train ramba_passkey": "--max-steps 2 --global-batch-size 2 --eval-tokens 256",
    "distill --model": "--max-tokens 320 --seq-length 64 --eval-tokens 128 --report-length 64 --recall-trials 0",
    "eval perplexity": "--max-tokens 8192",
    "eval passkey": "--lengths 256",
}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """What the commands name. A tiny local Llama stands for the hub's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["longzoo"])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "my-texts").mkdir()
    (tmp_path / "my-texts/a.txt").write_text((ROOT / "docs/training.md").read_text() * 100)
    turns = [{"role": "user", "content": "Say something."}, {"role": "assistant", "content": "Something."}]
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 400)
    model = load_model("llama-tiny", vocab_size=500, num_hidden_layers=1)
    model.tokenizer_files = load_tokenizer(train_tokenizer(tmp_path / "tokenizer")).files()
    model.save_pretrained(HUB_MODEL)
    return tmp_path


def run_commands(page):
    lines = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    for program, *words in filter(None, lines):
        if program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
        elif program == "torchrun":
            subprocess.run([*TORCHRUN, *words, *SHORTER["train lm"].split()], check=True)
        elif program == "longzoo":
            main([*words, *("" if "--dry-run" in words else SHORTER.get(" ".join(words[:2]), "")).split()])
        else:
            assert program in ("source", "pip")  # test_install.py covers pip


@pytest.mark.parametrize(
    ("page", "run", "printed"),
    [
        ("your-data", "mine", "perplexity"),
        ("comparing", "mqar", "attention"),
        ("your-layer", "mingru", "def "),
        ("your-block", "sparse", "ok      reports"),
        ("conversion", "student", "| trained student"),
        ("fine-tuning", "chat", "chat-hf"),
        ("long-context", "long", "perplexity"),
        ("cluster", "ranks", "between segments"),
        ("ramba", "ramba_passkey-demo", "depth"),
    ],
)
def test_a_task_pages_commands(users_folder, capsys, page, run, printed):
    run_commands(f"docs/{page}.md")
    assert len(updates(f"runs/{run}")) == 2 and printed in capsys.readouterr().out


def test_the_pages_on_chat_and_exporting(users_folder, monkeypatch, capsys):
    model = load_model(HUB_MODEL)
    model.tokenizer_files["chat_template.jinja"] = CHATML.encode()
    model.save_pretrained(f"{HUB_MODEL}-Instruct")
    (users_folder / "notes.txt").write_text("Some notes.")
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(users_folder / "modules"))
    run_commands("docs/chat.md")
    run_commands("docs/exporting.md")
    exec("\n".join(blocks("docs/exporting.md", "python")), {})
    assert "['The state" in capsys.readouterr().out and (users_folder / "smol-gguf/model.gguf").is_file()


def test_the_sweeps_file(users_folder, capsys):
    [text] = blocks("docs/sweeps.md", "yaml")
    (users_folder / "sweep.yaml").write_text(text)
    main(["sweep", "sweep.yaml", "--output-dir", "runs/sweep", "--print-commands"])
    lines = capsys.readouterr().out.splitlines()
    assert ["--import examples/kda.py" in line for line in lines] == [False] * 3 + [True] * 3


def test_the_readmes_commands_and_code(users_folder, capsys):
    main(["train", "mamba-infinite", *SHORTER["train mamba-infinite"].split()])  # stands for `make demo`
    run_commands("README.md")
    for code in blocks("README.md", "python"):
        exec(code, {})
    assert "Held-out bits per byte" in capsys.readouterr().out
    assert len(updates("runs/mine")) == 2


def test_the_code_on_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text((ROOT / "docs/python.md").read_text())
    exec("\n".join(blocks("docs/python.md", "python")), {})
    assert (tmp_path / "memory.pdf").exists()
    assert list(map(len, json.loads(capsys.readouterr().out.splitlines()[-1]))) == [8, 8]
