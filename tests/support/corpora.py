"""Small corpora and tokenizers for tests of the data layer."""

import inspect
import json
import textwrap

import numpy as np

PROSE = inspect.getsource(textwrap) + "Ünïcode 字字字 🙂, and\t tabs.\n"


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def documents(corpus):
    spans = map(corpus.document_span, range(corpus.document_count))
    return [corpus.read(start, stop - start)[0].tolist() for start, stop in spans]


def write_chunks(folder, counts, length=16, sources=("web", "code")):
    """Chunks of random rows whose first two ids are their chunk and their index, and held-out files beside them."""
    rng = np.random.default_rng(0)
    for chunk, count in enumerate(counts):
        rows = [[chunk, row, *rng.integers(97, 101, length - 1).tolist()] for row in range(count)]
        write_jsonl(folder / "train" / f"train_{chunk}.jsonl", [{"token_ids": row} for row in rows])
    for at, source in enumerate(sources):
        rows = rng.integers(97, 101 + 50 * at, (3 + at, length + 1)).tolist()
        write_jsonl(folder / "valid" / f"{source}.jsonl", [{"token_ids": row, "source": source} for row in rows])
    return folder


def train_tokenizer(folder, kind="byte-level"):
    """A real BPE tokenizer in the style of GPT-2 or of Llama, saved as transformers saves it."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE(unk_token="<unk>"))
    alphabet = []
    if kind == "byte-level":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:  # no pre-tokenizer, so merges cross words, and a space is put in front
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        inner.decoder = decoders.Metaspace()
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(PROSE.splitlines(keepends=True), trainer)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    wrapped.save_pretrained(folder)
    return folder
