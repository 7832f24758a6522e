"""`Potential.compile`: energy, forces and stress traced into one graph."""
