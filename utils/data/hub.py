"""Hugging Face datasets: on the hub, saved to disk, or in a copy of a repository."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...files import write_json
from ..errors import UserError
from .cache import cache_root, digest, locked
from .settings import DataSettings

_OPTION = re.compile(r",(\w+)=")
_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.+))?")
_SLICE = re.compile(r"([^\[]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


@dataclass(frozen=True)
class Request:
    """A dataset as `--data` names it: `allenai/c4,subset=en,tokens=1e8`."""

    source: str
    name: str
    subset: str | None = None
    files: str | None = None
    revision: str | None = None
    split: str | None = None
    tokens: int | None = None

    @property
    def folder(self) -> Path | None:
        path = Path(self.name).expanduser()
        return path if path.is_dir() else None

    def load(self, revision: str | None, *, streaming: bool) -> dict[str, Any]:
        """Its splits by name."""
        with self.explaining():
            import datasets

            if self.folder and is_saved_dataset(self.folder):
                opened = datasets.load_from_disk(str(self.folder), keep_in_memory=False)
            else:
                options = {"data_files": self.files, "revision": revision, "streaming": streaming}
                opened = datasets.load_dataset(str(self.folder or self.name), self.subset, **options)
        return dict(opened) if isinstance(opened, dict) else {str(opened.split or "train"): opened}

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub client, datasets and Arrow share no error type
            reason = " ".join(str(error).split("\n")[:2]).strip() or type(error).__name__
            what = "cannot be read as a dataset" if self.folder else "is not a file or folder, nor a dataset that loads"
            hint = " (--data-config names a subset)" if "config" in reason.lower() else ""
            raise UserError(f"{self.name} {what}{hint}: {reason}") from error


@dataclass(frozen=True)
class Split:
    """Rows of a dataset. Nothing is fetched until they are read."""

    name: str
    request: Request
    commit: str | None
    split: str
    bounds: tuple[str | None, ...]  # the two ends of a slice, in rows or per cent
    count: int | None  # of the whole split's rows, if the dataset's card gives it
    paths: tuple[Path, ...]

    @property
    def identity(self) -> str:
        r = self.request
        place = os.path.realpath(r.folder) if r.folder else r.name
        return digest([place, r.subset, r.files, self.commit or r.revision, r.tokens, self.split, self.bounds])

    def batches(self, size: int) -> Iterator[Any]:
        """Arrow tables. A whole training split of the hub's is downloaded, which can resume; anything less is streamed.

        So is a folder, because datasets would serve its cached copy of any folder with the same name and card.
        """
        needs_count = any(bound and not bound.isdigit() for bound in self.bounds)
        is_part = bool(self.request.tokens or any(self.bounds) or self.split != "train")
        streaming = bool(self.request.folder) or (is_part and bool(self.count or not needs_count))
        rows = self.request.load(self.commit or self.request.revision, streaming=streaming)[self.split]
        count = len(rows) if hasattr(rows, "__len__") else 1 << 62
        if needs_count and not hasattr(rows, "__len__"):
            with self.request.explaining():
                count = self.count or sum(map(len, rows.with_format("arrow").iter(size)))
        start, stop = (_row(bound, count) if bound else None for bound in self.bounds)
        wanted, done = range(count)[start:stop], 0
        with self.request.explaining():
            for batch in rows.with_format("arrow").iter(size):  # datasets' own `take` reads on past the end
                if own := range(max(done, wanted.start), min(done + len(batch), wanted.stop)):
                    yield batch.slice(own.start - done, len(own))
                if (done := done + len(batch)) >= wanted.stop:
                    return


def _row(bound: str, count: int) -> int:
    return round(int(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound)


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / n).is_file() for n in ("state.json", "dataset_info.json")
    )


def parse_request(source: str, subset: str | None) -> Request | None:
    """What `source` asks for, if it is a folder that holds a dataset or is spelled like a name on the hub."""
    name, *words = [source] if Path(source).expanduser().exists() else _OPTION.split(source)
    options: dict[str, Any] = {"subset": subset}
    if address := _ADDRESS.fullmatch(name.rstrip("/")):
        name, options["revision"], options["files"] = address.groups()
    elif not _is_dataset(name):
        return None
    options |= zip(words[::2], words[1::2], strict=True)
    if unknown := options.keys() - {"subset", "split", "files", "revision", "tokens"}:
        raise UserError(
            f"{source}: a dataset takes subset=, split=, files=, revision= and tokens=, not {min(unknown)}="
        )
    if "tokens" in options:
        if not re.fullmatch(r"[1-9]\d{0,17}(\.\d+(?=e))?(e\d\d?)?", options["tokens"]):
            raise UserError(f"{source}: tokens= takes a positive number, such as 5000000 or 5e6")
        options["tokens"] = int(float(options["tokens"]))
    return Request(source, name, **options)


def _is_dataset(name: str) -> bool:
    path = Path(name).expanduser()
    if not path.exists():
        in_local_folder = "/" in name and path.parent.exists()
        is_file = re.search(
            r"(?i)\.((nd)?jsonl?|parquet|arrow|[ct]sv|txt|md|bin|idx|npy|gz|zstd?|bz2|xz|zip|tar)$", name
        )
        is_prefix = Path(f"{path}.idx").exists()  # as Megatron names its pairs
        return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not (in_local_folder or is_file or is_prefix)
    card = path / "README.md"  # of a copy of a hub repository
    declares_splits = card.is_file() and re.match(rb"(?s)---\s.*^configs:", card.read_bytes(), re.MULTILINE)
    return is_saved_dataset(path) or bool(declares_splits)


class Dataset:
    """A dataset's splits and commit. The hub is asked for them once per cache, however many ranks and runs follow."""

    def __init__(self, request: Request, settings: DataSettings) -> None:
        self.request, cache = request, cache_root(settings)
        files = sorted(request.folder.resolve().rglob("[!.]*")) if request.folder else []
        self._paths = tuple(f for f in files if f.is_file() and ".git" not in f.parts and cache not in f.parents)
        if request.folder:
            self.commit, self.splits = None, dict.fromkeys(self._count_rows())  # its card may be out of date
            return
        note = cache / "hub" / digest([request.name, request.subset, request.files, request.revision])
        with locked(note):
            if settings.overwrite_cache or not note.exists():
                write_json(note, {"splits": self._count_rows(), "commit": self._find_commit()})
            known = json.loads(note.read_bytes())
        self.commit, self.splits = known["commit"], known["splits"]

    def split(self, wanted: str | None, usual: Sequence[str], flag: str) -> Split:
        """The split or slice `wanted`, else the first there is of `usual`, else the only one."""
        fallback = next(iter(self.splits)) if len(self.splits) == 1 else usual[0]
        wanted = wanted or next((split for split in usual if split in self.splits), fallback)
        request, match = self.request, _SLICE.fullmatch(wanted)
        if not match or match[1] not in self.splits:
            raise UserError(
                f"{request.name} has no split {wanted!r}; choose one of {', '.join(self.splits)} with {flag}"
            )
        details = filter(None, [request.subset, wanted, self.commit and f"commit {self.commit[:12]}"])
        name = f"{request.name} ({', '.join(details)})"
        return Split(name, request, self.commit, match[1], match.groups()[1:], self.splits[match[1]], self._paths)

    def _count_rows(self) -> dict[str, int | None]:
        splits = self.request.load(self.request.revision, streaming=True)
        cards = {name: (rows.info.splits or {}).get(name) for name, rows in splits.items()}
        return {name: card.num_examples if card and not self.request.files else None for name, card in cards.items()}

    def _find_commit(self) -> str | None:
        import huggingface_hub

        with contextlib.suppress(Exception):  # offline, datasets reads the copy that it has
            return huggingface_hub.dataset_info(self.request.name, revision=self.request.revision).sha
        return None
