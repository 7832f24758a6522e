from molbatch.io.repair import require_complete as require_complete  # SHIM
