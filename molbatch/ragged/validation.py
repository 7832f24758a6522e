from molbatch.ragged.packed import check_values as check_values  # SHIM
