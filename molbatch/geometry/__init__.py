"""This package holds cells, neighbour lists, and what a batch says about each structure."""
