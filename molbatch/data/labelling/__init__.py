"""Labelling structures with a teacher, which is an ASE calculator or the name of one.

    mmff, teachers     the teachers that have names, and what identifies any teacher
    charge_and_spin    how a structure's state reaches a calculator
    calculation, pool  one calculation, and many on workers
    frames             from batches to atoms, and from their outcomes to labelled batches
    journal, job       a whole job of labelling, which resumes

Workers import only the first three lines, which must not import torch: that takes seconds.
"""
