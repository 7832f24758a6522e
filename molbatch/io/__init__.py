"""Reading and writing files, and converting to and from ASE and RDKit.

A `Format` in formats/ turns a file into `Records`, which keep the file's own keys, types and units.
field_types.py packs them into a batch, and labels.py gives that batch molbatch's keys and units.
"""
