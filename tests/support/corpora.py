"""Small corpora and tokenizers for tests of the data layer."""

import inspect
import json
import textwrap

import numpy as np

from longzoo.utils.data import DataSettings, load_corpora, load_corpus
from longzoo.utils.tokenizer import ByteTokenizer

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


def write_repository(folder, records):
    """A copy of a hub repository, whose card still gives the size of its first version."""
    card = "configs:\n- config_name: default\n  data_files: rows.jsonl\n"
    card += "dataset_info:\n  splits:\n  - name: train\n    num_bytes: 1\n    num_examples: 1\n"
    write_jsonl(folder / "rows.jsonl", records)
    (folder / "README.md").write_text(f"---\n{card}---\n")
    return folder


def load(path, tokenizer=None, **flags):
    return load_corpus(DataSettings(data=(str(path),), **flags), tokenizer or ByteTokenizer())


def texts_and_answers(corpus, tokenizer=None):
    """Each document's text, and the part of it that the loss counts."""
    spell, found = (tokenizer or ByteTokenizer()).spell, []
    for start, stop in map(corpus.document_span, range(corpus.document_count)):
        ids = corpus.read(start, stop - start)[0]
        found.append((spell(ids), spell(ids[~corpus.ignored(start, stop - start)])))
    return found


def split(*paths, **flags):
    """The training and validation corpora of these sources, as bytes."""
    return load_corpora(DataSettings(data=tuple(map(str, paths)), **flags), ByteTokenizer())


def spelled(corpus):
    """Each document's text, without its end token."""
    return [bytes(token for token in ids if token < 256).decode() for ids in documents(corpus)]


def write_texts(path, texts):
    return write_jsonl(path, [{"text": text} for text in texts])


def letters(seed, length):
    return "".join(np.random.default_rng(seed).choice(list("abcdefgh"), length))
