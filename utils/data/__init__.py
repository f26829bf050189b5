"""Any source of text or token ids as a memory-mapped stream of tokens with document boundaries."""

from .corpus import Corpus
from .loading import load_corpora, load_corpus, write_store
from .settings import DataSettings
from .text import read_text

__all__ = ["Corpus", "DataSettings", "load_corpora", "load_corpus", "read_text", "write_store"]
