"""What a file holds, and which of a folder's files are its corpus."""

import contextlib
import functools
import glob
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from .cache import cache_root, tell
from .hub import is_saved_dataset
from .settings import DataFormat, DataSettings
from .store import Store, is_store, open_store
from .text import looks_like_text, suffix_of

_BY_SUFFIX: dict[str, DataFormat] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_BY_SUFFIX |= {
    ".csv": "csv",
    ".tsv": "csv",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
}
_LITTER = re.compile(r"\..*|.*~|__pycache__|__MACOSX|Thumbs\.db|desktop\.ini|_SUCCESS", re.IGNORECASE)
_SIDE_FILE = re.compile(
    r"""(.*[._-])?(meta(data)?|manifest|index|infos?|stats|statistics|schema|config)\.(json|[ct]sv|ya?ml)
    | (tokenizer|vocab|special_tokens_map|added_tokens|state)\.(json|model) | merges\.txt | _(common_)?metadata
    | (md5|sha\d+|check)sums?(\.txt)? | .*\.(md5|sha\d+|crc|lock|idx|pkl|pyc|png|jpe?g|gif)""",
    re.IGNORECASE | re.VERBOSE,
)
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.(md|txt|rst|cff))?|prepare\w*\.(py|sh|log)", re.IGNORECASE
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@dataclass(frozen=True)
class File:
    path: Path
    format: DataFormat  # "auto" is left only on token files, whose header may give the width

    @property
    def holds_ids(self) -> bool:
        return self.format in ("auto", "uint16", "uint32")

    @property
    def index(self) -> Path | None:
        """The file beside token ids that says where their documents end."""
        beside = (Path(f"{self.path}.len.pkl"), self.path.with_suffix(".idx")) if self.holds_ids else ()
        return next((path for path in beside if path.is_file()), None)

    @property
    def paths(self) -> list[Path]:
        return [self.path, self.index] if self.index else [self.path]

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def identity(self) -> str:
        """The same under every name and link."""
        status = self.path.stat()
        return f"{status.st_dev} {status.st_ino or self.path.resolve()}"


def natural_order(path: Path | str) -> tuple[list[list[int | str]], str]:
    """Case-blind, with numbers by value: chunk2 comes before Chunk10."""
    names = [re.split(r"([0-9]+)", name.casefold()) for name in Path(path).parts]
    return [[int(word) if at % 2 else word for at, word in enumerate(name)] for name in names], str(path)


def expand(name: str) -> list[Path]:
    """The path `name` if it exists, else what it matches as a glob."""
    path = Path(name).expanduser()
    if not name or path.exists():
        return [path] if name else []
    return sorted(map(Path, glob.glob(str(path), recursive=True)), key=natural_order)  # noqa: PTH207


def listing(folder: Path) -> list[Path]:
    names = [path.name for path in folder.iterdir() if not _LITTER.fullmatch(path.name)]
    return [folder / name for name in sorted(names, key=natural_order)]


def find_files(name: str, settings: DataSettings) -> list[File | Store]:
    """What a path or a glob holds. For a folder or a glob it says what is read and what is not."""
    walk, path = _Walk(settings), Path(name).expanduser()
    try:
        prefix = str(path).removesuffix(".idx")
        if not path.is_dir() and all(Path(prefix + end).is_file() for end in (".bin", ".idx")):
            path = Path(prefix + ".bin") if path.suffix == ".idx" or not path.exists() else path
        found = [walk.file(path)] if path.is_file() else walk.matches(name)
        for file in (source.path for source in found if isinstance(source, File)):
            if file.stat().st_size < 1024 and file.read_bytes().startswith(_LFS_POINTER):
                raise UserError(f"{file} is a git-LFS pointer, not the file itself; fetch that with `git lfs pull`")
    except OSError as error:
        raise UserError(f"cannot read {error.filename or name}: {error.strerror}") from error
    skipped = f"; passing over {some(walk.passed_over, 8)}" if walk.passed_over else ""
    if not found:
        raise UserError(f"the corpus is empty: there are no files in {name}{skipped}")
    if skipped or len(found) > 1:
        kinds = Counter("store" if isinstance(s, Store) else "token ids" if s.holds_ids else s.format for s in found)
        counts = ", ".join(f"{count:,} as {kind}" for kind, count in kinds.items())
        tell(f"{name}: reading {some([Path(source.name).name for source in found], 3)} ({counts}){skipped}")
    return found


def some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


class _Walk:
    def __init__(self, settings: DataSettings) -> None:
        self._format, self._cache = settings.data_format, cache_root(settings)
        self.passed_over: list[str] = []

    def matches(self, name: str) -> list[File | Store]:
        if not (matches := expand(name)):
            raise UserError(f"no file or folder matches {name!r}")
        folders, spelled_out = {match for match in matches if match.is_dir()}, Path(name).expanduser().parents
        is_ours = functools.cache(lambda folder: folder not in spelled_out and self._is_ours(folder))
        # `**` also matches what is inside a matched folder, or a run.
        paths = [path for path in matches if folders.isdisjoint(path.parents) and not any(map(is_ours, path.parents))]
        found = [source for path in paths for source in self._under(path, ())]
        corpus = [source for source in found if not self._is_side_file(source)]
        if len(corpus) < len(found) and all(map(_is_paperwork, corpus)):  # then its name only resembles a side file's
            corpus = list(filter(self._is_side_file, found))
        if any(isinstance(source, Store) or source.format not in ("text", "raw") for source in corpus):
            corpus = [source for source in corpus if not _is_paperwork(source)]
        return self._only(corpus, found)

    def file(self, path: Path) -> File | Store:
        if self._format != "auto":
            return File(path, self._format)
        if path.name.endswith("data") and (File(path, "uint16").index or not looks_like_text(path)):
            return File(path, "uint16")
        if suffix_of(path) in (".bin", ".npy") and (File(path, "auto").index or not looks_like_text(path)):
            return File(path, "auto")
        return File(path, _BY_SUFFIX.get(suffix_of(path), "text"))

    def _under(self, path: Path, above: tuple[Path, ...]) -> Iterator[File | Store]:
        if not path.is_dir():
            if not path.exists():
                raise UserError(f"{path} is a link to nothing; mend or remove it")
            if not path.is_file():
                raise UserError(f"{path} is a pipe or a device; save its content to a file")
            yield self.file(path)
        elif is_store(path):
            yield open_store(path)
        elif is_saved_dataset(path):
            raise UserError(f"{path} is a saved dataset; name it in --data itself")
        elif not self._is_ours(path) and (real := path.resolve()) not in above:  # a link may lead back up
            found = [source for entry in listing(path) for source in self._under(entry, (*above, real))]
            yield from self._corpus_in(path, found)

    def _corpus_in(self, folder: Path, found: list[File | Store]) -> list[File | Store]:
        """Token files in RAMba's layout are all of their folder's corpus."""
        files = [s for s in found if isinstance(s, File) and not self._is_side_file(s) and not _is_paperwork(s)]
        named = [file for file in files if file.holds_ids and file.path.name.endswith("data")]
        chunks = [f for f in named if f.path.parent.parent == folder and f.path.parent.name.lower().startswith("chunk")]
        ids = chunks or [file for file in named if file.path.parent == folder]
        # A name alone may be chance. Text that stays beside such a file is refused later, with both names.
        other = sum(file.path.stat().st_size for file in files if not file.holds_ids) if ids else 0
        is_usual = chunks or all(re.fullmatch(r"(\d+_)?data", file.path.name) for file in ids)
        outweighs = is_usual and sum(file.path.stat().st_size for file in ids) > other
        if ids and (not other or outweighs or any(file.index for file in ids)):
            return self._only(ids, found)
        return found

    def _is_side_file(self, source: File | Store) -> bool:
        takes_all = self._format in ("text", "raw")
        return isinstance(source, File) and not takes_all and bool(_SIDE_FILE.fullmatch(source.path.name))

    def _is_ours(self, folder: Path) -> bool:
        if folder.resolve() in (self._cache, self._cache.with_name("kernels")):
            return True
        for name, keys in (("run.json", {"script", "settings"}), ("config.json", {"longzoo"})):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if keys <= set(json.loads((folder / name).read_bytes())):
                    self.passed_over.append(f"{folder} (a run or a model)")
                    return True
        return False

    def _only(self, kept: Sequence[File | Store], found: Sequence[File | Store]) -> list[File | Store]:
        used = {
            str(path) for source in kept for path in (source.paths if isinstance(source, File) else [source.folder])
        }
        self.passed_over += [source.name for source in found if source.name not in used]
        return list(kept)


def _is_paperwork(source: File | Store) -> bool:
    """Beside records or ids this is no part of the corpus. Beside other text it may be."""
    return isinstance(source, File) and bool(_PAPERWORK.fullmatch(source.path.name))
