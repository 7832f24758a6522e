"""The outputs of simulation and quantum-chemistry programs.

ASE, cclib and dpdata parse the numbers. These modules give them one step at a time, add what they
pass over, and take out what they invent. ase_files.py imports them only when it reads.
"""
