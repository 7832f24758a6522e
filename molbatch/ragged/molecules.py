from molbatch.ragged.collation import split_column as split_column  # SHIM
from molbatch.ragged.molecule import as_molecule as as_molecule  # SHIM
