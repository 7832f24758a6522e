"""Small files in the layouts that simulation and quantum-chemistry programs print."""

import numpy as np

WATER = np.array([[0, 0, 0.12], [0, 0.76, -0.47], [0, -0.76, -0.47]])
# In hartree/bohr.
FORCES = np.array([[0, 0, -0.02], [0, 0.01, 0.01], [0, -0.01, 0.01]])
RULE = " " + "-" * 69 + "\n"


def rows(values, starts=("",) * 3, end=""):
    return "".join(
        f"{start} {x:14.9f} {y:14.9f} {z:14.9f}{end}\n"
        for start, (x, y, z) in zip(starts, values, strict=True)
    )


def orientation(kind, positions):
    heading = f"      {kind} orientation:\n{RULE} Center Atomic\n Number Number\n{RULE}"
    return heading + rows(positions, (" 1 8 0", " 2 1 0", " 3 1 0")) + RULE


def scf_done(energy):
    return f" SCF Done:  E(RB3LYP) =  {energy:.9f}     A.U. after    9 cycles\n"


GAUSSIAN_FORCES = (
    f" Center     Atomic                   Forces (Hartrees/Bohr)\n Number Number X Y Z\n{RULE}"
    + rows(FORCES, (" 1 8", " 2 1", " 3 1"))
    + RULE
)
MULLIKEN = """ Mulliken charges:
               1
     1  O   -0.600000
     2  H    0.300000
     3  H    0.300000
 Sum of Mulliken charges =   0.00000
 Mulliken charges with hydrogens summed into heavy atoms:
               1
     1  O    0.000000
 Electronic spatial extent (au):  <R**2>=  19.0
"""


def gaussian_job(*parts, charge=0, multiplicity=1):
    return (
        f" Entering Gaussian System, Link 0=g16\n Charge = {charge:2} Multiplicity = {multiplicity}"
        f"\n{''.join(parts)} 1\\1\\GINC-NODE\\SP\n Normal termination of Gaussian 16\n"
    )


def orca_step(positions, energy, charge=1, multiplicity=2, gradient=""):
    return (
        f"CARTESIAN COORDINATES (ANGSTROEM)\n{RULE}{rows(positions, ('  O', '  H', '  H'))}\n"
        f" Total Charge           Charge          ....    {charge}\n"
        f" Multiplicity           Mult            ....    {multiplicity}\n\n"
        f"FINAL SINGLE POINT ENERGY       {energy}\n\n{gradient}\n"
    )


def orca(*steps):
    return f"* O   R   C   A *\n{''.join(steps)}****ORCA TERMINATED NORMALLY****\n"


def runner(positions, forces, energy):
    atoms = "".join(
        f"atom {x} {y} {z} {symbol} 0.0 0.0 {' '.join(map(str, force))}\n"
        for symbol, (x, y, z), force in zip("OHH", positions, forces, strict=True)
    )
    return f"begin set=train\ncomment begin here\n{atoms}energy {energy}\ncharge 1.0\nend\n"


def dump(columns, *atoms, units=""):
    start = f"ITEM: UNITS\n{units}\n" if units else ""
    return (
        f"{start}ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n"
        f"0 5\n0 5\n0 5\nITEM: ATOMS id {columns}\n" + "".join(f"{line}\n" for line in atoms)
    )


def outcar(*steps, version="5.4.4", electrons=2):
    return (
        f" vasp.{version}\n POTCAR:    PAW_PBE H 15Jun2001\n POTCAR:    PAW_PBE H 15Jun2001\n"
        "   ions per type =               2\n   ISPIN  =      1\n   ZVAL   =   1.00\n"
        f"   NELM   =      4;   NELMIN=  2\n   NELECT =      {electrons:.4f}\n" + "".join(steps)
    )


def ionic_step(energy, iterations=2, verdict="", forces=True, learned=False):
    ml = "ML " * learned
    text = "".join(f"----- Iteration      1(   {n + 1})  -----\n" for n in range(iterations))
    text += f"{verdict}\n  in kB  10 10 10 0 0 0\n      direct lattice vectors\n"
    text += rows(8 * np.eye(3))
    if forces:
        text += f" POSITION          TOTAL-FORCE (eV/Angst){' (ML)' * learned}\n{RULE}"
        text += " 0.0 0.0 0.0 0.3 0.0 0.0\n 0.72 0.0 0.0 -0.3 0.0 0.0\n"
    return (
        f"{text}  {ml}FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n{RULE}"
        f"  free  energy {ml}  TOTEN  =  {energy - 0.1} eV\n\n"
        f"  {ml}energy  without entropy=  {energy + 0.1}  {ml}energy(sigma->0) =  {energy}\n\n"
    )


STRUCTURE = (
    '<crystal><varray name="basis"><v>8 0 0</v><v>0 8 0</v><v>0 0 8</v></varray></crystal>'
    '<varray name="positions"><v>0 0 0</v><v>0.09 0 0</v></varray></structure>'
)
VASPRUN_START = (
    '<?xml version="1.0"?>\n<modeling><kpoints><varray name="kpointlist"><v>0 0 0</v></varray>'
    '<varray name="weights"><v>1</v></varray></kpoints><parameters><i type="int" name="NELM">3</i>'
    '<i name="NELECT">1</i></parameters><atominfo><array name="atoms"><set><rc><c>H</c></rc>'
    '<rc><c>H</c></rc></set></array><array name="atomtypes"><set><rc><c>2</c><c>H</c><c>1</c>'
    f'<c>1</c></rc></set></array></atominfo><structure name="initialpos">{STRUCTURE}'
)


def calculation(energy, iterations=1):
    energies = (
        f'<energy><i name="e_fr_energy">{energy}</i><i name="e_0_energy">{energy}</i></energy>'
    )
    step = (
        f'<structure>{STRUCTURE}<varray name="forces"><v>0.3 0 0</v><v>-0.3 0 0</v></varray>'
        + energies
    )
    # A step of the machine-learned force field has no element of its own.
    scf = f"<scstep>{energies}</scstep>" * iterations
    return f"<calculation>{scf}{step}</calculation>" if iterations else step


def cp2k_frame(step, values):
    comment = f" i = {step:8}, time = {step / 2:12.3f}, E = {-17.1 - step / 100:20.10f}"
    return f"3\n{comment}\n{rows(values, ('  O', '  H', '  H'))}"


def cp2k_log(*results, kind="ENERGY_FORCE"):
    return f""" DBCSR| CPU Multiplication driver                 BLAS
 CP2K| version string:                            CP2K version 2023.1
 GLOBAL| Project name                             w
 GLOBAL| Run type                                 {kind}
 CELL| Vector a [angstrom]:       5.123     0.000     0.000   |a| =     5.123450
 CELL| Vector b [angstrom]:       0.000     5.000     0.000   |b| =     5.000000
 CELL| Vector c [angstrom]:       0.000     0.000     5.000   |c| =     5.000000
 CELL| Periodicity                                XY
 DFT| Multiplicity                                2
 DFT| Charge                                      1
  1. Atomic kind: OW                              Number of atoms:       1
  2. Atomic kind: HE                              Number of atoms:       2
 MODULE QUICKSTEP: ATOMIC COORDINATES IN ANGSTROM

   Atom Kind Element         X             Y             Z       Z(eff)     Mass
{rows(WATER, (" 1 1 O 8", " 2 2 H 1", " 3 2 H 1"), " 1.0000 1.0079")}
{"".join(results)}"""


CP2K_ENERGY = """  *** SCF run converged in    11 steps ***
 ENERGY| Total FORCE_EVAL ( QS ) energy [a.u.]:              -17.100000000000000

"""
CP2K_FORCES = f""" ATOMIC FORCES in [a.u.]

 # Atom   Kind   Element          X              Y              Z
{rows(FORCES, (" 1 1 O", " 2 2 H", " 3 2 H"))} SUM OF ATOMIC FORCES 0 0 0 0

 STRESS| Analytical stress tensor [GPa]
 STRESS|                        x                   y                   z
{rows(2 * np.eye(3), [f" STRESS|      {axis}" for axis in "xyz"])}
 MD_INI| Potential energy [hartree]      -17.1
"""
CP2K_2025 = f"""  *** SCF run converged in    11 steps ***
 ENERGY| Total FORCE_EVAL ( QS ) energy [hartree]            -17.100000000000000

 FORCES| Atomic forces [hartree/bohr]
 FORCES|   Atom     x               y               z               |f|
{rows(FORCES, [f" FORCES|      {n}" for n in (1, 2, 3)], " 0.02")} FORCES| Sum 0 0 0

 STRESS| Analytical stress tensor [bar]
 STRESS|                        x                   y                   z
{rows(2e4 * np.eye(3), [f" STRESS|      {axis}" for axis in "xyz"])}
"""

CIF = """data_x
_cell_length_a 4.0
_cell_length_b 4.0
_cell_length_c 4.0
_cell_angle_alpha 90
_cell_angle_beta 90
_cell_angle_gamma 90
_symmetry_space_group_name_H-M 'P 1'
loop_
_atom_site_label
_atom_site_type_symbol
_atom_site_fract_x
_atom_site_fract_y
_atom_site_fract_z
_atom_site_occupancy
Fe1 FE 0 0 0 1.0
O1 O2- 0.5 0.5 0.5 {}
"""
MMCIF_TAGS = (
    "group_PDB id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id label_seq_id "
    "Cartn_x Cartn_y Cartn_z occupancy pdbx_PDB_model_num"
)
MMCIF = (
    "data_w\n#\nloop_\n"
    + "".join(f"_atom_site.{tag} \n" for tag in MMCIF_TAGS.split())
    + """HETATM 1 O "O5'" A HOH A . 0.000 0.000 0.120 0.60 1
HETATM 2 O "O5'" B HOH A . 0.000 0.000 0.320 0.40 1
HETATM 3 FE FE . FE B . 3.000 0.000 0.000 1.00 1
HETATM 4 FE FE . FE B . 4.000 0.000 0.000 1.00 2
#
"""
)
