from molbatch.io.read import Piece as Piece, find_pieces as find_pieces  # SHIM
