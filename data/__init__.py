"""Files to documents, to curated documents, to shards, to training rows."""

from .corpus import Corpus, build_corpus
from .curation.filters import Curation
from .document import Document
from .encoding import ChatEncoder, encode_documents
from .errors import DataError
from .formats.readers import read_documents
from .listing import Listing, list_files
from .loading.batch import IGNORE_INDEX, Batch, Example, fill_rows
from .loading.example_loader import ExampleLoader, Layout
from .loading.infilling import Infilling
from .loading.loader import Loader, Seen, mix_shares
from .loading.packing import pack
from .loading.record_loaders import PairLoader, PromptLoader
from .shards import Shards, build_shards
from .sources import Places, Reading, Source
from .splitting.lineage import Fingerprints
from .splitting.splits import SPLITS, Shares
from .workers import Workers, start_workers

__all__ = [
    "IGNORE_INDEX",
    "SPLITS",
    "Batch",
    "ChatEncoder",
    "Corpus",
    "Curation",
    "DataError",
    "Document",
    "Example",
    "ExampleLoader",
    "Fingerprints",
    "Infilling",
    "Layout",
    "Listing",
    "Loader",
    "PairLoader",
    "Places",
    "PromptLoader",
    "Reading",
    "Seen",
    "Shards",
    "Shares",
    "Source",
    "Workers",
    "build_corpus",
    "build_shards",
    "encode_documents",
    "fill_rows",
    "list_files",
    "mix_shares",
    "pack",
    "read_documents",
    "start_workers",
]
