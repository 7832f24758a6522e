"""The outputs of programs, against the numbers that were printed in them."""

import gzip
import sys
from pathlib import Path

import ase
import ase.io
import numpy as np
import programs_support as files
import pytest
from ase.units import Bohr, Debye, GPa, Hartree, Rydberg, kcal, mol
from io_support import saved
from programs_support import FORCES, WATER

import molbatch as mb

pytestmark = pytest.mark.filterwarnings("ignore::molbatch.MolbatchWarning")

ASE_SAMPLES = Path(ase.__file__).parent / "test" / "testdata"
INPUT = files.orientation("Input", WATER)
# The water turned about y, so that its z becomes x, and shifted along x.
TURNED = files.orientation("Standard", WATER[:, ::-1] * [1, 1, -1] + [1, 0, 0])


@pytest.fixture
def read(tmp_path):
    """Give a function from a file's text to its molecules and the text of its report."""

    def read(text, name, **options):
        path = saved(tmp_path, text, name)
        return mb.read(path, **options), "\n".join(mb.Dataset(path, **options).report.lines())

    return read


def assert_close(found, expected, tolerance=1e-6):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=0, atol=tolerance)


def assert_water(molecule, energy):
    """Check a water whose energy is given in hartree."""
    assert molecule["atoms", "numbers"].tolist() == [8, 1, 1]
    assert_close(molecule["atoms", "positions"], WATER)
    assert_close(molecule["energy"], energy * Hartree)
    assert_close(molecule["atoms", "forces"], FORCES * Hartree / Bohr)


def column(molecules, key):
    return [molecule[key].item() for molecule in molecules]


ORCA_GRADIENT = "CARTESIAN GRADIENT\n-----\n\n" + files.rows(-FORCES, ("1 O :", "2 H :", "3 H :"))
MP2_GRADIENT = "The final MP2 gradient\n" + files.rows(-FORCES, ("  0:", "  1:", "  2:"))
CATIONS = {
    "gaussian.log": files.gaussian_job(
        INPUT, files.scf_done(-76), files.MULLIKEN, files.GAUSSIAN_FORCES, charge=1, multiplicity=2
    ),
    "orca.out": files.orca(files.orca_step(WATER, -76, gradient=ORCA_GRADIENT)),
    "mp2.out": files.orca(files.orca_step(WATER, -76, gradient=MP2_GRADIENT)),
}


@pytest.mark.parametrize("name", CATIONS)
@pytest.mark.parametrize("unit", [None, "hartree", "kcal/mol"])
def test_a_log_is_converted_once_and_keeps_its_state(read, name, unit):
    (cation,), report = read(CATIONS[name], name, energy_unit=unit)
    assert_water(cation, -76)
    assert (cation["charge"], cation["multiplicity"]) == (1, 2)
    assert ("was not used" in report) == (unit == "kcal/mol")


@pytest.mark.parametrize("name", ["gaussian.log", "orca.out"])
def test_a_log_saved_on_windows_or_compressed_reads_the_same(read, name):
    text = CATIONS[name]
    assert_water(read(text.replace("\n", "\r\n").encode("utf-16"), "a.out")[0][0], -76)
    assert_water(read(gzip.compress(text.encode()), "a.log.gz")[0][0], -76)


def test_gaussian_forces_in_other_axes_are_left_out(read):
    text = files.gaussian_job(TURNED, files.scf_done(-76), files.GAUSSIAN_FORCES)
    (water,), report = read(text, "a.log")
    assert "forces" not in water["atoms"].keys() and "standard orientation" in report


def test_gaussian_dipole_is_moved_to_the_axes_of_the_positions(read):
    # A unit charge on the oxygen, which the standard orientation has at x = 1.12.
    dipole = f" Dipole moment (Debye):\n    X= {1.12 / Debye:.6f} Y= 0.0 Z= 0.0 Tot= 5.4\n"
    text = files.gaussian_job(INPUT, TURNED, files.scf_done(-76), dipole, charge=1)
    assert_close(read(text, "a.log")[0][0]["dipole"], WATER[0], 1e-5)


def test_gaussian_jobs_are_all_read_but_not_their_repeats(read):
    step = INPUT, files.scf_done(-76), files.GAUSSIAN_FORCES
    jobs = [
        files.gaussian_job(*step, INPUT, files.MULLIKEN),
        files.gaussian_job(*step),
        files.gaussian_job(
            INPUT, " Convergence criterion not met.\n", files.scf_done(-75), charge=1
        ),
    ]
    found, report = read("".join(jobs), "a.log")
    assert column(found, "charge") == [0, 1] and column(found, "scf_converged") == [True, False]
    assert_water(found[0], -76)
    assert_close(found[0]["atoms", "charges"], [-0.6, 0.3, 0.3])
    assert "record 2: the SCF is unconverged" in report


@pytest.mark.parametrize(
    "line",
    [
        " ONIOM: extrapolated energy =     -75.5\n",
        " Counterpoise corrected energy =  -75.5\n",
        " Total Energy, E(TD-HF/TD-DFT) =  -75.5\n",
    ],
)
def test_gaussian_energy_is_the_one_that_the_forces_belong_to(read, line):
    text = files.gaussian_job(INPUT, files.scf_done(-76), line, files.GAUSSIAN_FORCES)
    assert_water(read(text, "a.log")[0][0], -75.5)


def test_orca_jobs_keep_their_own_forces_and_state(read):
    first = files.orca_step(WATER, -76, gradient=ORCA_GRADIENT)
    second = files.orca_step(WATER * 1.1, "-75 (Wavefunction not fully converged!)", -1)
    found, _ = read(files.orca(first, second), "a.out")
    assert_water(found[0], -76)
    assert "forces" not in found[1]["atoms"].keys()
    assert column(found, "charge") == [1, -1] and column(found, "scf_converged") == [True, False]


def test_a_log_that_is_cut_off_says_so(read):
    geometry = files.orientation("Input", WATER * 1.1)
    whole = files.gaussian_job(INPUT, files.scf_done(-76), geometry)
    found, report = read(whole.partition(" 1\\1")[0], "a.log")
    assert len(found) == 1 and "cut off" in report
    with pytest.raises(mb.MolbatchError, match="before its first energy"):
        read(whole.partition(" SCF Done")[0], "a.log")


def test_runner_data_is_in_atomic_units_unless_declared(read, tmp_path):
    atomic = files.runner(WATER / Bohr, FORCES, -76.4)
    (water,), report = read(atomic, "input.data")
    assert_water(water, -76.4)
    assert water["charge"] == 1 and "states no units" in report
    assert_water(mb.read(tmp_path, energy_unit="hartree", length_unit="bohr")[0], -76.4)
    in_ev = files.runner(WATER, FORCES * Hartree / Bohr, -76.4 * Hartree)
    assert_water(read(in_ev, "input.data", energy_unit="eV", length_unit="Å")[0][0], -76.4)
    with pytest.raises(mb.MolbatchError, match=r"record 2.*cut off"):
        read(atomic + atomic.partition("energy")[0], "input.data")


def test_lammps_types_need_elements(read):
    text = files.dump("type x y z fx fy fz", "2 2 2.6 1 1 -0.5 0 0", "1 1 1 1 1 0.5 0 0")
    with pytest.raises(mb.MolbatchError, match="elements="):
        read(text, "a.lammpstrj")
    with pytest.raises(mb.MolbatchError, match="type 2"):
        read(text, "a.lammpstrj", elements=["Si"])
    (silica,), report = read(text, "a.lammpstrj", elements=["Si", "O"])
    assert silica["atoms", "numbers"].tolist() == [14, 8] and "not used" not in report
    assert silica["atoms", "forces"][0, 0] == 0.5 and "energy" not in silica.keys()


def test_lammps_masses_name_only_elements_that_they_match(read):
    def text(mass):
        return files.dump("type mass x y z", "1 1 28.09 1 1 1", f"2 2 {mass} 2.6 1 1")

    assert read(text(16), "a.dump")[0][0]["atoms", "numbers"].tolist() == [14, 8]
    with pytest.raises(mb.MolbatchError, match="elements="):
        read(text(15.035), "a.dump")  # A united methyl group.


def test_lammps_data_file(tmp_path):
    path, silica = tmp_path / "a.data", ase.Atoms("SiO", WATER[:2], cell=[5, 5, 5])
    ase.io.write(path, silica, "lammps-data", specorder=["Si", "O"])
    with pytest.raises(mb.MolbatchError, match="elements="):
        mb.read(path)
    assert mb.read(path, elements="Si,O")[0]["atoms", "numbers"].tolist() == [14, 8]
    ase.io.write(path, silica, "lammps-data", masses=True)
    assert mb.read(path)[0]["atoms", "numbers"].tolist() == [14, 8]


@pytest.mark.parametrize(
    ("style", "option"), [("real", None), ("real", "kcal/mol"), ("", "kcal/mol")]
)
def test_lammps_units_are_applied_once(read, style, option):
    atoms = "1 Si 1 1 1 2 0 0", "2 O 2.6 1 1 -2 0 0"
    frames = [files.dump("element x y z fx fy fz", *atoms, units=x) for x in (style, "")]
    found, _ = read("".join(frames), "a.lammpstrj", energy_unit=option)
    assert_close([x["atoms", "forces"][0, 0] for x in found], [2 * kcal / mol] * 2)


def test_lammps_frames_that_are_cut_off_or_have_no_scale_are_refused(read):
    with pytest.raises(mb.MolbatchError, match="1 of its 2 atoms"):
        read(files.dump("element x y z", "1 Si 1 1 1"), "a.lammpstrj")
    with pytest.raises(mb.MolbatchError, match="'lj'"):
        read(files.dump("element x y z", "1 Ar 1 1 1", "2 Ar 2 1 1", units="lj"), "a.lammpstrj")


@pytest.mark.parametrize("sign", [1, -1])
def test_outcar_marks_unconverged_steps_and_turns_the_stress_once(read, sign):
    reached = "--- aborting loop because EDIFF is reached ---"
    text = files.outcar(files.ionic_step(-5.0, 4, reached), files.ionic_step(-6.6), electrons=3)
    found, report = read(text, "OUTCAR", stress_sign=sign)
    assert column(found, "scf_converged") == [False, True] and "unconverged" in report
    assert (found[0]["energy"], found[0]["free_energy"], found[0]["charge"]) == (-5.0, -5.1, -1)
    assert_close(found[0]["stress"], -GPa * np.eye(3))
    # VASP 6 says this only when it is true.
    assert read(text.replace("5.4.4", "6.4.2"), "OUTCAR")[0][0]["scf_converged"]


def test_outcar_steps_without_dft_forces_are_left_out_and_named(read):
    learned = files.ionic_step(-1.0, 0, learned=True)
    steps = learned, files.ionic_step(-6.6), learned, files.ionic_step(-2.0, forces=False)
    found, report = read(files.outcar(*steps, files.ionic_step(-6.7)), "OUTCAR")
    assert column(found, "energy") == [-6.6, -6.7]
    assert "machine-learned" in report and "NWRITE" in report
    with pytest.raises(mb.MolbatchError, match="machine-learned"):
        read(files.outcar(learned), "OUTCAR")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("OUTCAR", files.outcar(files.ionic_step(-6.5), files.ionic_step(-6.6))[:-200]),
        ("OUTCAR", files.outcar(files.ionic_step(-6.5), files.ionic_step(-6.6))[:-30]),
        ("OUTCAR", files.outcar(files.ionic_step(-6.5), files.ionic_step(-6.625))[:-4]),
        ("vasprun.xml", files.VASPRUN_START + (files.calculation(-6.5) * 2)[:-120]),
    ],
)
def test_a_vasp_step_that_is_cut_off_is_a_bad_record(read, name, text):
    with pytest.raises(mb.MolbatchError, match="record 2: the file is cut off"):
        read(text, name)
    assert column(read(text, name, on_error="skip")[0], "energy") == [-6.5]


def test_vasprun_tells_convergence_charge_and_learned_steps(read):
    steps = files.calculation(-6.5, 3), files.calculation(-1.0, 0), files.calculation(-6.6, 2)
    found, report = read(files.VASPRUN_START + "".join(steps), "vasprun.xml.old")
    assert column(found, "energy") == [-6.5, -6.6] and column(found, "charge") == [1, 1]
    assert column(found, "scf_converged") == [False, True]
    assert "machine-learned" in report and "cut off" in report


def test_cp2k_folder_joins_positions_forces_and_cells(tmp_path):
    saved(tmp_path, "".join(files.cp2k_frame(n, WATER) for n in range(3)), "w-pos-1.xyz")
    saved(tmp_path, "".join(files.cp2k_frame(n, FORCES) for n in (0, 2)), "w-frc-1.xyz")
    saved(tmp_path, files.cp2k_frame(0, FORCES / 100), "w-vel-1.xyz")
    found = mb.read(tmp_path)
    assert len(found) == 3 and not found[0]["pbc"].any()
    assert_water(found[2], -17.12)
    assert "forces" not in found[1]["atoms"].keys()
    saved(tmp_path, files.cp2k_log(kind="MD"), "run.out")
    first = mb.read(tmp_path / "w-pos-1.xyz")[0]
    assert_close(first["cell"], np.diag([5.12345, 5, 5]))
    assert first["charge"] == 1 and first["pbc"].tolist() == [True, True, False]
    cells = "".join(f"{n} 0.0 {6 + n} 0 0 0 6 0 0 0 6 216\n" for n in range(3))
    saved(tmp_path, f"# Step Time\n{cells}", "w-1.cell")
    assert [x["cell"][0, 0] for x in mb.read(tmp_path)] == [6, 7, 8]


@pytest.mark.parametrize("results", [files.CP2K_ENERGY + files.CP2K_FORCES, files.CP2K_2025])
@pytest.mark.parametrize("kind", ["ENERGY_FORCE", "MD"])
def test_cp2k_log_gives_its_first_geometry(read, results, kind):
    later = results.replace("-17.1", "-18.1") * (kind == "MD")
    (cation,), _ = read(files.cp2k_log(results, later, kind=kind), "a.out", energy_unit="hartree")
    assert_water(cation, -17.1)
    assert_close(cation["stress"], -2 * GPa * np.eye(3))
    assert (cation["charge"], cation["multiplicity"], cation["scf_converged"]) == (1, 2, True)


def test_cp2k_log_without_forces_or_convergence(read):
    text = files.cp2k_log(files.CP2K_ENERGY.replace("run converged", "run NOT converged"))
    (cation,), _ = read(text, "a.log")
    assert "forces" not in cation["atoms"].keys() and not cation["scf_converged"]


def test_cif_marks_partial_occupancy(read):
    found, report = read("".join(map(files.CIF.format, ("1", "?", "0.5(1)"))), "a.cif")
    assert column(found, "disordered") == [False, False, True] and "partly occupied" in report
    assert found[1]["atoms", "numbers"].tolist() == [26, 8]


def test_mmcif_reads_as_pdb_does(read):
    (first, second), _ = read(files.MMCIF, "a.cif")
    assert first["atoms", "numbers"].tolist() == [8, 26] and first["lacks_hydrogens"]
    assert_close(first["atoms", "positions"], [[0, 0, 0.12], [3, 0, 0]])
    assert_close(second["atoms", "positions"], [[4, 0, 0]])
    with pytest.raises(mb.MolbatchError, match="mmCIF file is cut off"):
        read(files.MMCIF[:-15], "a.cif")


@pytest.fixture
def deepmd(tmp_path):
    (tmp_path / "set.000").mkdir()
    saved(tmp_path, "0\n1\n1\n", "type.raw")
    arrays = {
        "coord": WATER, "box": 2 * np.eye(3), "energy": -76 * Hartree, "virial": np.eye(3),
        "force": FORCES * Hartree / Bohr, "fparam": 300,
    }  # fmt: skip
    for name, values in arrays.items():
        np.save(tmp_path / "set.000" / name, np.tile(np.ravel(values), (2, 1)).squeeze())
    return tmp_path


def test_deepmd_system(deepmd):
    with pytest.raises(mb.MolbatchError, match="elements="):
        mb.read(deepmd)
    assert_water(mb.read(deepmd, elements=["O", "H"])[1], -76)
    saved(deepmd, "O\nH\n", "type_map.raw")
    assert_close(mb.read(deepmd)[0]["stress"], -np.eye(3) / 8)
    assert "fparam" in mb.Dataset(deepmd).report.left_out
    np.save(deepmd / "set.000" / "real_atom_types", [[0, 1, 1], [1, -1, 1]])
    saved(deepmd, "", "nopbc")
    mixed = mb.read(deepmd)[1]
    assert mixed["atoms", "numbers"].tolist() == [1, 1] and not mixed["pbc"].any()
    np.save(deepmd / "set.000" / "energy", np.array([{}, {}]))
    with pytest.raises(mb.MolbatchError, match="pickle"):
        mb.read(deepmd)


QCHEM = f"""Welcome to Q-Chem
A Quantum Leap Into The Future Of Chemistry
             Standard Nuclear Orientation (Angstroms)
    I     Atom           X                Y                Z
{files.RULE}{files.rows(WATER, (" 1 O", " 2 H", " 3 H"))}{files.RULE}\
 Nuclear Repulsion Energy =     9.1 hartrees
 There are        5 alpha and        4 beta electrons
 Total energy in the final basis set =      -76.0000000000
 Gradient of SCF Energy
            1           2           3
{files.rows(-FORCES.T, ("    1", "    2", "    3"))} Max gradient component = 2.000E-02
 Thank you very much for using Q-Chem.  Have a nice day.
"""


def test_cclib_reads_other_programs(read):
    (cation,), _ = read(QCHEM, "a.out")
    assert_water(cation, -76)
    assert (cation["charge"], cation["multiplicity"]) == (1, 2)
    with pytest.raises(mb.MolbatchError, match="not the output of a program"):
        read("Job 12 was cancelled\n", "slurm.out")


def test_missing_extras_are_named_and_needed_only_for_their_formats(read, deepmd, monkeypatch):
    for name in ("cclib", "dpdata"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(mb.MolbatchError, match="pip install dpdata"):
        mb.read(deepmd)
    with pytest.raises(mb.MolbatchError, match="pip install cclib"):
        read(QCHEM, "a.out")
    for name, text in CATIONS.items():
        assert_water(read(text, name)[0][0], -76)


def test_qbox_is_in_atomic_units_and_positive_under_compression():
    first = mb.read(ASE_SAMPLES / "qbox_test.xml")[0]
    assert_close(first["cell"], 16 * Bohr * np.eye(3))
    assert_close(first["atoms", "forces"][0, 0], 0.00284439 * Hartree / Bohr)
    assert_close(first["stress"][0, 0], 0.40316092 * GPa)


def test_castep_energy_includes_the_dispersion(read):
    text = (ASE_SAMPLES / "castep" / "md.castep").read_text()
    corrected = "NB dispersion corrected est. 0K energy* = -1352.5 eV\n"
    lines = (line + corrected * line.startswith("NB est. 0K") for line in text.splitlines(True))
    assert read("".join(lines), "a.castep")[0][0]["energy"] == -1352.5


def test_espresso_takes_the_hybrid_energy_and_the_charge(read):
    text = """     Program PWSCF v.7.2 starts
     lattice parameter (alat)  =      10.0000  a.u.
     number of atoms/cell      =            1
     number of atomic types    =            1
     number of electrons       =         8.00
     celldm(1)=  10.000000  celldm(2)=   0.000000  celldm(3)=   0.000000
     crystal axes: (cart. coord. in units of alat)
               a(1) = (   1.000000   0.000000   0.000000 )
               a(2) = (   0.000000   1.000000   0.000000 )
               a(3) = (   0.000000   0.000000   1.000000 )
     atomic species   valence    mass     pseudopotential
        Cl             7.00    35.45300     Cl( 1.00)
     site n.     atom                  positions (alat units)
         1           Cl  tau(   1) = (   0.0000000   0.0000000   0.0000000  )
!    total energy              =     -30.00000000 Ry
!!   total energy              =     -30.50000000 Ry
"""
    (chloride,), _ = read(text, "a.out", energy_unit="rydberg")
    assert_close(chloride["energy"], -30.5 * Rydberg, 1e-3)
    assert chloride["charge"] == -1


def test_dl_poly_forces_are_in_tens_of_joules_a_mole(read):
    text = f"title\n 2 1 1\n{files.rows(9 * np.eye(3))}Ar 1\n0 0 0\n0 0 0\n9648.533 0 0\n"
    assert_close(read(text, "CONFIG")[0][0]["atoms", "forces"], [[1, 0, 0]])


def test_xsf_forces_are_in_hartree_except_from_aenet(read):
    text = "ATOMS\nH 0 0 0 0.5 0 0\n"
    assert_close(read(text, "a.xsf")[0][0]["atoms", "forces"][0, 0], 0.5 * Hartree)
    (atom,), _ = read(f"# total energy = -13.6 eV\n\n{text}", "a.xsf")
    assert (atom["energy"], atom["atoms", "forces"][0, 0]) == (-13.6, 0.5)


def test_lengths_that_ase_converts_are_not_converted_again(tmp_path):
    ase.io.write(tmp_path / "a.gro", ase.Atoms("OH2", WATER, cell=[9, 9, 9], pbc=True))
    assert_close(mb.read(tmp_path / "a.gro", length_unit="nm")[0]["atoms", "positions"], WATER)


def test_a_folder_of_logs_needs_no_format(tmp_path):
    for name, text in {**CATIONS, "slurm-1.out": "Job 1 ended\n", "job.com": "# hf\n"}.items():
        saved(tmp_path, text, name)
    data = mb.Dataset(tmp_path)
    assert len(data) == len(CATIONS) and "slurm-1.out" in data.report.left_out["*.out"]
    saved(tmp_path, "1\n\nH 0 0 0\n", "job.xyz")
    data = mb.Dataset(tmp_path)
    assert len(data) == 1 and '"*.log"' in data.report.left_out["*.log"]
    globs = [tmp_path / name for name in ("*.xyz", "*.log", "*.out")]
    assert len(mb.read(globs)) == 1 + len(CATIONS)


def test_cp2k_side_files_are_not_listed_as_left_out(tmp_path):
    saved(tmp_path, files.cp2k_frame(0, WATER), "w-pos-1.xyz")
    saved(tmp_path, files.cp2k_log(kind="MD"), "run.out")
    saved(tmp_path, "0 0.0 6 0 0 0 6 0 0 0 6 216\n", "w-1.cell")
    assert mb.Dataset(tmp_path).report.left_out == {}


@pytest.mark.parametrize(
    "origin",
    [
        "The origin for moment calculation is the CENTER OF MASS  = ( 1.0,  0.0 -2.0)",
        "Position of electric origin             ...     1.000000     0.000000    -2.000000",
    ],
)
def test_orca_dipole_of_an_ion_is_about_the_origin(read, origin):
    dipole = f"{origin}\nTotal Dipole Moment    :  0.0  0.5  0.0\n"
    (cation,), _ = read(files.orca(files.orca_step(WATER, -76, gradient=dipole)), "a.out")
    assert_close(cation["dipole"], np.array([1, 0.5, -2]) * Bohr)


def test_mmcif_keeps_long_names(read):
    text = files.MMCIF.replace(". FE B .", ". A1LU6 BA 12345").replace('O "O5\'"', "D D1")
    (first, _), _ = read(text, "a.cif")
    assert list(first["atoms", "chains"]) == ["A", "BA"]
    assert list(first["atoms", "residue_names"]) == ["HOH", "A1LU6"]
    assert first["atoms", "residue_numbers"].tolist() == [1, 12345]
    assert first["atoms", "numbers"][0] == 1 and first["atoms", "isotopes"][0] == 2


def test_gro_elements_come_from_names_residues_and_distances(read):
    def gro(*atoms):
        rows = [f"    1{r:5}{name:>5}    1{x:8.3f}   0.000   0.000\n" for r, name, x in atoms]
        return f"title\n{len(atoms)}\n{''.join(rows)} 9 9 9\n"

    ions = [("NA", "NA", 1), ("CL", "CL", 2), ("CA", "CA", 3), ("MOL", "Pt", 4)]
    ligand = [("LIG", "Ca1", 5), ("LIG", "O2", 5.12), ("LIG", "CL3", 4.82)]
    (found,), report = read(gro(("ALA", "CA", 0), *ions, *ligand), "a.gro")
    assert found["atoms", "numbers"].tolist() == [6, 11, 17, 20, 78, 6, 8, 17]
    assert "atoms' names" in report
    with pytest.raises(mb.MolbatchError, match="'MW' shows no element"):
        read(gro(("SOL", "OW", 0), ("SOL", "MW", 0.015)), "a.gro")


def test_dl_poly_elements_come_from_names_and_distances(read):
    atoms = {"NA": 0, "CL": 2.8, "OW": 6, "HO": 7}
    text = "title\n 0 0 4\n" + "".join(f"{name} 1\n{x} 0 0\n" for name, x in atoms.items())
    assert read(text, "CONFIG")[0][0]["atoms", "numbers"].tolist() == [11, 17, 8, 1]


@pytest.mark.parametrize("energy", [-76.0, 0.0])
def test_gamess_atoms_are_known_by_their_charge(read, energy):
    atoms = zip(("OXYGEN  8.0", "HE  1.0", "H2  1.0"), WATER / Bohr, strict=True)
    text = (
        " ATOM      ATOMIC          COORDINATES (BOHR)\n  CHARGE  X  Y  Z\n"
        + "".join(f" {name} {x:.10f} {y:.10f} {z:.10f}\n" for name, (x, y, z) in atoms)
        + f"\n FINAL RHF ENERGY IS {energy:.10f} AFTER 30 ITERATIONS\n"
    )
    (water,), _ = read(text, "a.log", format="gamess-us-out")
    assert water["atoms", "numbers"].tolist() == [8, 1, 1]
    assert_close(water["atoms", "positions"], WATER)
    assert water.get("energy", None) == (pytest.approx(energy * Hartree) if energy else None)


def test_psi4_prints_one_geometry_for_its_energy_and_again_for_its_gradient(read):
    geometry = (
        "  ==> Geometry <==\n\n    Molecular point group: c1\n    Full point group: C2v\n\n"
        "    Geometry (in Angstrom), charge = 0, multiplicity = 1:\n\n  Center X Y Z\n    ------\n"
        f"{files.rows(WATER, (' O', ' H', ' H'))}\n"
    )
    text = (
        " Psi4: An Open-Source Ab Initio Electronic Structure Package\n Psi4 1.11 release\n\n"
        f" Git: Rev {{}} zzzzzzz\n\n{geometry}  ==> Post-Iterations <==\n\n"
        f"  @RHF Final Energy:   -76.0\n\n{geometry}  -Total Gradient:\n Atom X Y Z\n ------\n"
        f"{files.rows(-FORCES, (' 1', ' 2', ' 3'))}\n*** Psi4 exiting successfully.\n"
    )
    (water,), _ = read(text, "output.dat")
    assert_water(water, -76)


def test_runner_data_may_have_fortran_exponents(read):
    (water,), _ = read(files.runner(WATER, FORCES, "-7.6D+01"), "input.data")
    assert_close(water["energy"], -76 * Hartree)
