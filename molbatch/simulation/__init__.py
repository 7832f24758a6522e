"""Models at work: the ASE calculator, relaxation, dynamics and vibrations."""
