"""The Coulomb potential of smeared charges, summed over molecules, wires, slabs and crystals."""
