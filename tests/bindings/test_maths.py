"""mesh.h's exact mathematics, beside NumPy's extended precision."""

import numpy as np
from resident import local, source, succeed

FUNCTIONS = ["exp", "log", "sin", "cos", "tanh"]
EDGES = [0.0, np.inf, np.nan, 5e-324, 1e-310, 1e-9, 0.785, 1.0, 20.0, 709.78, 709.79, 745.1, 745.2]
# No double is nearer to a multiple of a quarter turn.
HARDEST_ANGLE = 6381956970095103 * 2.0**797


def arguments(count):
    random = np.random.default_rng(4)
    any_bits = random.integers(0, 2**64, count, "u8").view("f8")
    ranges = [random.uniform(-most, most, count) for most in (1, 3, 20, 750)]
    edges = np.array([*EDGES, HARDEST_ANGLE, np.finfo("f8").max])
    return np.concatenate([edges, -edges, any_bits, *ranges, np.arange(count) * np.pi / 2])


def compute(tmp_path, x, gpus=()):
    np.save(tmp_path / "x.npy", x)
    calls = "".join(f"output[5 * i + {at}] = mesh_{f}(x[i]);" for at, f in enumerate(FUNCTIONS))
    program = source(
        tmp_path / "maths.cu",
        plan="""mesh_array *x = plan->constants(plan, sizeof *x);
            *x = mesh_input(plan, "x", MESH_F64, MESH_WHOLE);
            plan->output_rows = x->rows, plan->output_columns = 5;""",
        output=f"""const mesh_array *all = (const mesh_array *)m->constants;
            const double *x = (const double *)mesh_data(m, all);
            MESH_FOR(m, i, all->rows) {{ {calls} }}""",
    )
    files = [f"--input=x={tmp_path}/x.npy", f"--output={tmp_path}/y.npy"]
    assert (" cuda " in succeed(*local(1), "run", program, *files, gpus=gpus).stdout) == bool(gpus)
    return np.load(tmp_path / "y.npy")


def test_the_error_is_under_one_unit_in_the_last_place(tmp_path):
    assert np.finfo(np.longdouble).nmant >= 63
    x = arguments(100_000)
    for name, ours in zip(FUNCTIONS, compute(tmp_path, x).T, strict=True):
        with np.errstate(all="ignore"):
            exact = getattr(np, name)(x.astype(np.longdouble))
            rounded = exact.astype("f8")
        is_finite = np.isfinite(rounded)
        np.testing.assert_array_equal(ours[~is_finite], rounded[~is_finite])
        ours, exact, rounded = ours[is_finite], exact[is_finite], rounded[is_finite]
        assert (np.signbit(ours) == np.signbit(rounded)).all(), name
        unit = np.spacing(np.minimum(np.abs(ours), np.abs(rounded)))
        assert (np.abs(ours - exact) / unit).max() < 1, name


def test_the_ptx_gives_the_same_bits(tmp_path):
    x = arguments(2000)
    assert compute(tmp_path, x, gpus=(0,)).tobytes() == compute(tmp_path, x).tobytes()
