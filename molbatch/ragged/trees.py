from molbatch.ragged.columns import Cast as Cast  # SHIM
