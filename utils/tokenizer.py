"""Bytes and Hugging Face tokenizers behind one interface."""

import contextlib
import copy
import functools
import hashlib
import itertools
import json
import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ..models.errors import ModelError
from ..models.formats.hub import download, fetch_once
from ..models.formats.tokenizer_files import read_tokenizer_files, templates_in, with_templates
from .errors import UserError

if TYPE_CHECKING:
    from ..models.base import LanguageModel

__all__ = ["ByteTokenizer", "Tokenizer", "check_fits", "choose_tokenizer", "load_tokenizer", "tokenizer_of"]

START_KEY = "longzoo_start_token_id"  # in generation_config.json: what came before a document in training
# state-spaces' checkpoints ship no tokenizer, so it is chosen by the size of the vocabulary. The first is that of Mamba
# and Mamba-2, and the second that of Mamba-3.
_DEFAULT_TOKENIZERS = {50277: "EleutherAI/gpt-neox-20b", 128256: "meta-llama/Llama-3.1-8B"}
_BYTES_KEY = "longzoo_bytes"  # in tokenizer_config.json: lets us read a byte tokenizer without transformers
_PIECE = 1 << 16  # characters tokenized at once; the library needs about 100 bytes of memory for each
_LONGEST_WORD = 1 << 22  # characters searched for a safe cut, before the text is cut regardless
_CONTEXT = 256  # characters on each side of a cut that are tokenized to test it
_WORD_END = re.compile(r"(?<=[^\W_])\W")
_NO_TOKENIZER = 'the model comes without a tokenizer; name one with --tokenizer ("bytes", a folder or a hub id)'
_FINGERPRINT_TEXT = "The 12345 quick  foxes don't\n\n\tjump: x_y=f(z)! Ünï\u0301code 字 🙂 "
# Scripts whose vowels are combining marks, where tokenizers with one vocabulary may still end words differently.
_SPLITTING_TEXT = "नमस्ते दुनिया, สวัสดีชาวโลก مَرْحَبًا வணக்கம் 日本語のテキスト Привет I'LL 1234567 camelCase\r\n"


class Tokenizer(ABC):
    name: str
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    is_bytes: bool = False
    adds_bos: bool = False  # its model expects a start token in front of a prompt
    reads_text: bool = True
    unk_id: int | None = None
    special_tokens: Mapping[str, int] = {}  # the ids of special tokens, by the text that produces them
    knows_offsets: bool = False  # whether `measure_piece` is exact
    chat_templates: Mapping[str, str] = {}  # by name
    named_tokens: Mapping[str, str] = {}  # what a template may use, such as eos_token
    # Set by `for_model`, from the model's config and generation config.
    _trained_start_id: int | None = None
    _extra_end_ids: tuple[int, ...] = ()

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def start_id(self) -> int | None:
        """The id that precedes a document: the one used in training, else the start token, else the end token."""
        return next((i for i in (self._trained_start_id, self.bos_id, self.eos_id) if i is not None), None)

    @property
    def prompt_start(self) -> list[int]:
        return [self.start_id] if self.adds_bos and self.start_id is not None else []

    @property
    def end_ids(self) -> list[int]:
        """Every id that ends generation."""
        return [i for i in dict.fromkeys((self.eos_id, *self._extra_end_ids)) if i is not None]

    def for_model(self, model: "LanguageModel") -> Self:
        """This tokenizer, with the start and end tokens that the model's config and generation config name."""
        defaults = [getattr(c, "eos_token_id", None) for c in (model.config_class, *model.presets.values())]
        markers = {*self.special_tokens.values()} - {self.bos_id, self.pad_id, self.unk_id}
        ends: list[Any] = []
        for named in (getattr(model.config, "eos_token_id", None), model.generation_config.get("eos_token_id")):
            if isinstance(named, list | tuple):
                ends += named
            # A single id that equals a preset's default may come from another tokenizer, and be an ordinary token
            # in this one. It counts only if the model's own tokenizer has it as a special token.
            elif named not in defaults or (model.tokenizer_files and named in markers):
                ends.append(named)
        fitted = copy.copy(self)
        fitted.chat_templates = templates_in(model.tokenizer_files) or self.chat_templates
        fitted._trained_start_id = model.generation_config.get(START_KEY)
        fitted._extra_end_ids = tuple(i for i in ends if isinstance(i, int) and 0 <= i < model.vocab_size)
        return fitted

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for tokenizers that give text the same ids."""

    @property
    def identity(self) -> dict[str, str]:
        """What stored data records of the tokenizer that made it: its name, and the parts of its fingerprint."""
        return {"name": self.name, **dict(zip(("fingerprint", "splitting"), self.fingerprint.split("-"), strict=False))}

    def matches(self, identity: Mapping[str, str]) -> bool:
        """Whether this is the tokenizer that stored data records, as far as that record goes."""
        return all(identity.get(key, own) == own for key, own in self.identity.items() if key != "name")

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no start or end token added."""

    @abstractmethod
    def decode(self, ids: Iterable[int], keep: Collection[int] = ()) -> str:
        """Drops unknown ids and the special ones that are not in `keep`. Shows broken UTF-8 as U+FFFD."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files from which `load_tokenizer` and stock transformers load this tokenizer."""

    @property
    @abstractmethod
    def _bytes_by_id(self) -> list[bytes]:
        """The bytes that each id stands for."""

    @functools.cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """How many bytes of text each id stands for; 0 for special ids."""
        return np.array([len(spelling) for spelling in self._bytes_by_id], dtype=np.int64)

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        table = self._bytes_by_id
        return b"".join(table[i] for i in map(int, ids) if 0 <= i < self.vocab_size)

    def spell(self, ids: Iterable[int]) -> str:
        """The text of `ids` with its special tokens written out."""
        names = {index: token for token, index in self.special_tokens.items()}
        names.setdefault(-1 if self.eos_id is None else self.eos_id, "<eos>")
        parts = (self.to_bytes([i]) or names.get(i, f"<{i}>").encode() for i in map(int, ids))
        return b"".join(parts).decode(errors="replace")

    def measure_piece(self, context: str, piece: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """`encode_piece`, and how many of the piece's own bytes each id covers, as far as that can be told."""
        ids = self.encode_piece(context, piece)
        return ids, self.token_bytes[ids]

    def encode_stream(self, parts: Iterable[str]) -> Iterator[NDArray[np.int64]]:
        """The ids of `"".join(parts)`, a few at a time and in bounded memory."""
        for context, piece in self.cut(parts):
            yield self.encode_piece(context, piece)

    def encode_piece(self, context: str, piece: str) -> NDArray[np.int64]:
        """The ids of one pair from `cut`. The context keeps the tokenizer from treating the piece as a beginning."""
        skipped = len(self.encode(context)) if context else 0
        return np.array(self.encode(context + piece)[skipped:], dtype=np.int64)

    def cut(self, parts: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Divide a text, where no token spans the cut, into (context, piece) pairs that encode independently."""
        context, text, searched = "", "", _PIECE
        for part in parts:
            text, begin = text + part, 0
            while len(text) > begin + searched + _PIECE:
                end = self._find_cut(text, begin + searched)
                if end is None and searched < _LONGEST_WORD:
                    searched += _PIECE - _CONTEXT
                    continue
                yield context, text[begin : end or begin + searched]
                context = text[end - _CONTEXT : end] if end else ""
                begin, searched = end or begin + searched, _PIECE
            text = text[begin:]
        if text:
            yield context, text

    def _find_cut(self, text: str, start: int) -> int | None:
        """The first end of a word after `start` at which the tokens before it do not depend on the text after it."""
        for match in itertools.islice(_WORD_END.finditer(text, start, start + _PIECE - _CONTEXT), 64):
            at = match.start()
            before = self.encode(text[at - _CONTEXT : at])
            if self.encode(text[at - _CONTEXT : at + _CONTEXT])[: len(before)] == before:
                return at
        return None


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8 text."""

    knows_offsets = True

    def __init__(self, eos_id: int | None = 256, bos_id: int | None = None, pad_id: int | None = None) -> None:
        self.name, self.is_bytes, self.adds_bos = "bytes", True, bos_id is not None
        self.eos_id, self.bos_id, self.pad_id = eos_id, bos_id, pad_id
        roles = {"eos": eos_id, "bos": bos_id, "pad": pad_id}
        self._specials = {role: index for role, index in roles.items() if index is not None}
        for role, index in self._specials.items():
            if not isinstance(index, int) or not 0 <= index < 65536:
                raise UserError(f"a byte tokenizer's {role}_id must lie in 0 to 65535, not {index!r}")
        self.vocab_size = max([255, *self._specials.values()]) + 1

    @property
    def fingerprint(self) -> str:
        return "bytes"

    @functools.cached_property
    def _bytes_by_id(self) -> list[bytes]:
        return [bytes([i]) if i < 256 and i not in self._specials.values() else b"" for i in range(self.vocab_size)]

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="surrogateescape"))

    def encode_piece(self, context: str, piece: str) -> NDArray[np.int64]:
        return np.frombuffer(piece.encode(errors="surrogateescape"), dtype=np.uint8).astype(np.int64)

    def measure_piece(self, context: str, piece: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        ids = self.encode_piece(context, piece)
        return ids, np.ones_like(ids)

    def cut(self, parts: Iterable[str]) -> Iterator[tuple[str, str]]:
        return (("", part) for part in parts if part)

    def decode(self, ids: Iterable[int], keep: Collection[int] = ()) -> str:
        return self.to_bytes(ids).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        roles = {index: role for role, index in reversed(self._specials.items())}
        tokens = [*_byte_alphabet(), *(f"<{roles.get(i, f'unused{i}')}>" for i in range(256, self.vocab_size))]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        pipeline = {
            "version": "1.0",
            "added_tokens": [
                {"id": i, "content": tokens[i], "special": True, **plain} for i in range(256, len(tokens))
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": []},
        }
        if self.bos_id is not None:
            bos = tokens[self.bos_id]
            start = {"SpecialToken": {"id": bos, "type_id": 0}}
            first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
            pipeline["post_processor"] = {
                "type": "TemplateProcessing",
                "single": [start, first],
                "pair": [start, first, second],
                "special_tokens": {bos: {"id": bos, "ids": [self.bos_id], "tokens": [bos]}},
            }
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "split_special_tokens": True,  # "<eos>" in a text is five bytes
            "clean_up_tokenization_spaces": False,
            **{f"{role}_token": tokens[index] for role, index in self._specials.items()},
            _BYTES_KEY: {"version": 1, "eos_id": self.eos_id, "bos_id": self.bos_id, "pad_id": self.pad_id},
        }
        files = {"tokenizer.json": json.dumps(pipeline).encode(), "tokenizer_config.json": json.dumps(config).encode()}
        return with_templates(files, self.chat_templates)


class _HuggingFaceTokenizer(Tokenizer):
    def __init__(self, source: str, name: str) -> None:
        try:
            self._inner: Any = _auto_tokenizer(source)
        except Exception as error:  # the hub client, transformers and the Rust library share no error type
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise UserError(
                f'cannot load the tokenizer {name} (give "bytes", a folder or a hub id): {reason}'
            ) from error
        self.name = name
        self._vocab: dict[str, int] = self._inner.get_vocab()
        added = self._inner.added_tokens_decoder
        self._special_ids = {*self._inner.all_special_ids, *(i for i, token in added.items() if token.special)}
        if len(self._vocab) <= len(self._special_ids) + 1:  # transformers makes an empty one from config.json alone
            raise UserError(f"{name} holds no tokenizer; name one with --tokenizer")
        self.vocab_size = max(self._vocab.values()) + 1
        self.bos_id, self.eos_id, self.pad_id = (getattr(self._inner, f"{r}_token_id") for r in ("bos", "eos", "pad"))
        self.unk_id = self._inner.unk_token_id
        self.special_tokens = {token: index for token, index in self._vocab.items() if index in self._special_ids}
        template, self.named_tokens = self._inner.chat_template, self._inner.special_tokens_map
        self.chat_templates = {"default": template} if isinstance(template, str) else template or {}
        self.knows_offsets = self._inner.is_fast
        self.adds_bos = self._inner.encode("a")[:1] == [self.bos_id]

    @functools.cached_property
    def fingerprint(self) -> str:
        # This hashes what the tokenizer does and not its files, which change with every release of transformers.
        vocabulary = [sorted(self._vocab.items()), self.encode(_FINGERPRINT_TEXT)]
        words = (
            self._inner(_SPLITTING_TEXT, add_special_tokens=False, verbose=False).word_ids()
            if self.knows_offsets
            else []
        )
        splitting = [self.encode(_SPLITTING_TEXT), words]
        return "-".join(hashlib.sha256(json.dumps(part).encode()).hexdigest()[:32] for part in (vocabulary, splitting))

    @functools.cached_property
    def _bytes_by_id(self) -> list[bytes]:
        backend = getattr(self._inner, "backend_tokenizer", None)
        decoder = json.dumps(json.loads(backend.to_str())["decoder"]) if backend else ""
        byte_of = {letter: byte for byte, letter in enumerate(_byte_alphabet())}
        added = set(self._inner.added_tokens_decoder)

        def bytes_of(token: str, index: int) -> bytes:
            if index in added:
                return token.encode()
            if '"ByteLevel"' in decoder and all(letter in byte_of for letter in token):
                return bytes(byte_of[letter] for letter in token)
            if '"WordPiece"' in decoder:
                return (token[2:] if token.startswith("##") else " " + token).encode()
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            if type(self._inner).__name__ == "ByT5Tokenizer":
                return token.encode("latin-1")
            return token.replace("▁", " ").replace("</w>", " ").encode()

        table = [b""] * self.vocab_size
        for token, index in self._vocab.items():
            if index not in self._special_ids:
                table[index] = bytes_of(token, index)
        return table

    def encode(self, text: str) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=False, verbose=False))

    def measure_piece(self, context: str, piece: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        if not self.knows_offsets:
            return super().measure_piece(context, piece)
        skipped = len(self.encode(context)) if context else 0
        found = self._inner(context + piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ends = np.array([max(0, end - len(context)) for _, end in found["offset_mapping"][skipped:]], np.int64)
        data = np.frombuffer(piece.encode() + b" ", np.uint8)
        character_starts = np.flatnonzero(data & 0xC0 != 0x80)
        sizes = np.diff(character_starts[np.maximum.accumulate(ends)], prepend=0)
        return np.array(found["input_ids"][skipped:], np.int64), sizes

    def decode(self, ids: Iterable[int], keep: Collection[int] = ()) -> str:
        known = [i for i in map(int, ids) if 0 <= i < self.vocab_size and (i not in self._special_ids or i in keep)]
        return str(self._inner.decode(known, clean_up_tokenization_spaces=False))

    def files(self) -> dict[str, bytes]:
        return with_templates(self._files, self.chat_templates)

    @functools.cached_property
    def _files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self._inner.save_pretrained(folder)
            return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}


class IdsOnly(Tokenizer):
    """Stands in for the unknown tokenizer of data that arrives as ids."""

    def __init__(self, vocab_size: int, error_message: str = _NO_TOKENIZER) -> None:
        self._error_message = error_message
        self.name, self.vocab_size, self.reads_text = "none", vocab_size, False
        self.bos_id = self.eos_id = self.pad_id = None

    @property
    def fingerprint(self) -> str:
        return "none"

    @functools.cached_property
    def _bytes_by_id(self) -> list[bytes]:
        return [b""] * self.vocab_size

    def encode(self, text: str) -> list[int]:
        raise UserError(self._error_message)

    def decode(self, ids: Iterable[int], keep: Collection[int] = ()) -> str:
        return " ".join(str(int(i)) for i in ids)

    def spell(self, ids: Iterable[int]) -> str:
        return self.decode(ids)

    def files(self) -> dict[str, bytes]:
        return {}


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """`source` is "bytes", a folder or a hub id."""
    name = os.fspath(source)
    if name == "bytes":
        return ByteTokenizer()
    path = Path(name).expanduser()
    if path.is_file():
        raise UserError(f"the tokenizer {name} is a file; give the folder that holds it")
    if not path.is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f'the tokenizer {name} is not "bytes", a folder or a hub id')
    if not any(path.glob("tokenizer*")):  # an unfinished run has it in its checkpoints
        path = max(path.glob("checkpoints/step-*"), default=path)
    config = path / "tokenizer_config.json"
    found = _byte_tokenizer(config.read_bytes(), str(config)) if config.is_file() else None
    if found:
        found.chat_templates = templates_in(read_tokenizer_files(path))
    return found or _HuggingFaceTokenizer(str(path), name)


def tokenizer_of(model: "LanguageModel") -> Tokenizer:
    """The tokenizer that was saved with `model`, or that its family always uses."""
    tokenizer = own_tokenizer(model) or _default_tokenizer(model)
    tokenizer.encode("")  # if there is no tokenizer, IdsOnly raises an error that says so
    return tokenizer.for_model(model)


def own_tokenizer(model: "LanguageModel") -> Tokenizer | None:
    if model.tokenizer_files:
        return _from_files(model.tokenizer_files, model.export_config().get("model_type"))
    return None if model.byte_ids is None else ByteTokenizer(**model.byte_ids)


def choose_tokenizer(name: str | None, model: "LanguageModel") -> Tokenizer:
    """The tokenizer called `name`, else the model's own, else one that serves token ids and refuses text."""
    own = own_tokenizer(model)
    tokenizer = (own or _default_tokenizer(model)) if name is None else load_tokenizer(name)
    if own and own.is_bytes and tokenizer.is_bytes:  # only the model's own knows its special ids
        tokenizer = own
    check_fits(tokenizer, model)
    return tokenizer.for_model(model)


def _default_tokenizer(model: "LanguageModel") -> Tokenizer:
    if not hasattr(model, "to_state_spaces") or not (name := _DEFAULT_TOKENIZERS.get(model.config.vocab_size)):
        return IdsOnly(model.vocab_size)
    try:
        return load_tokenizer(name)
    except UserError:  # data that is already token ids needs no tokenizer, so the error waits for text
        return IdsOnly(model.vocab_size, f"{_NO_TOKENIZER}. Its usual one, {name}, could not be fetched")


def check_fits(tokenizer: Tokenizer, model: "LanguageModel") -> None:
    """Refuse a tokenizer that has ids the model lacks, or that differs from the one saved with the model."""
    if tokenizer.vocab_size > model.vocab_size:
        raise UserError(
            f"the tokenizer {tokenizer.name} has {tokenizer.vocab_size} ids, but the model's vocabulary has only "
            f"{model.vocab_size}; name the model's own with --tokenizer"
        )
    if model.tokenizer_files and (own := own_tokenizer(model)) and own.fingerprint != tokenizer.fingerprint:
        raise UserError(f"the tokenizer {tokenizer.name} differs from the one saved with the model; drop --tokenizer")


def _auto_tokenizer(source: str) -> Any:
    from transformers import AutoTokenizer

    def load(local: bool) -> Any:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False, local_files_only=local)

    if Path(source).is_dir():
        return load(True)
    try:
        download(source, None, [])  # with no network this fails at once, where transformers retries for a minute
    except ModelError:
        with contextlib.suppress(OSError, ValueError):
            return load(True)
        raise
    return fetch_once(("tokenizer", source), load)


def _from_files(files: Mapping[str, bytes], model_type: str | None) -> Tokenizer:
    found = _byte_tokenizer(files.get("tokenizer_config.json", b"{}"), "the model's tokenizer_config.json")
    return found or _hugging_face_from_files(tuple(sorted(files.items())), model_type)


@functools.lru_cache(maxsize=2)
def _hugging_face_from_files(files: tuple[tuple[str, bytes], ...], model_type: str | None) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files:
            (file := Path(folder, name)).parent.mkdir(exist_ok=True)
            file.write_bytes(content)
        if model_type not in (None, "longzoo_hybrid"):  # transformers chooses the tokenizer's class by it
            Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
        return _HuggingFaceTokenizer(folder, "saved with the model")


def _byte_tokenizer(config: bytes, where: str) -> ByteTokenizer | None:
    try:
        ours = json.loads(config).get(_BYTES_KEY)
        if ours is None:
            return None
        version, ids = ours["version"], [ours[key] for key in ("eos_id", "bos_id", "pad_id")]
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{where} is damaged: {error}") from error
    if version != 1:
        raise UserError(f"{where} has format version {version}; upgrade longzoo to read it")
    return ByteTokenizer(*ids)


def _byte_alphabet() -> list[str]:
    """The letter that byte-level tokenizers write for each byte: itself if it is visible, else one from U+0100 on."""
    stand_ins = map(chr, itertools.count(256))
    return [chr(byte) if 33 <= byte <= 126 or (byte >= 161 and byte != 173) else next(stand_ins) for byte in range(256)]
