"""The store: a folder of Arrow IPC parts and a manifest. docs/store.md describes the format."""

from molbatch.store.manifest import is_store
from molbatch.store.reader import Store
from molbatch.store.writer import write_store

__all__ = ["Store", "is_store", "write_store"]
