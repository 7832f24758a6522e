"""Labelling structures with a teacher, which is an ASE calculator or the name of one.

    mmff, teachers     the teachers that have names, and what identifies any teacher
    charge_and_spin    how a structure's state reaches a calculator
    calculation, pool  one calculation, and many on workers
    frames, storing    from batches to labelled batches, and to a store

Workers import only the first three lines, which must not import torch: that takes seconds.
"""
