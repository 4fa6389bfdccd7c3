"""Named inputs, as NumPy, SciPy and safetensors write them, and the examples that use them."""

import json
import threading

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
from harness import PATIENCE, ROOT, eventually
from resident import await_steps, fail, local, on, on_both_backends, source, succeed

import meshd

EXAMPLES = ROOT / "kernels/examples"
TYPES = {"?": "BOOL", "i1": "I8", "i2": "I16", "i4": "I32", "i8": "I64", "u1": "U8", "u2": "U16"}
TYPES |= {"u4": "U32", "u8": "U64", "f2": "F16", "f4": "F32", "f8": "F64", "c8": "C64"}


def echo(path, wanted, sharing="MESH_WHOLE"):
    """A program whose output is the shape of each input, and then all their bytes."""
    asks = "".join(
        f'all[{at}] = mesh_input(plan, "{name}", MESH_{kind}, {sharing});'
        for at, (name, kind) in enumerate(wanted.items())
    )
    each = f"for (const mesh_array *it = all; it < all + {len(wanted)}; it++)"
    known = "const mesh_array *all = (const mesh_array *)m->constants;"
    return source(
        path,
        plan=f"""mesh_array *all = plan->constants(plan, {len(wanted)} * sizeof *all); {asks}
            {each} plan->part_bytes += it->rows * it->row_bytes;
            {each} plan->output_rows += it->dimensions;
            plan->result_bytes = plan->state_bytes = plan->part_bytes;
            plan->output_rows += plan->part_bytes, plan->output_columns = 1;
            plan->operation = MESH_ALL_GATHER;""",
        contribute=f"""{known} uint64_t len = 0;
            {each} {{
                const uint8_t *data = (const uint8_t *)mesh_data(m, it);
                uint64_t bytes = mesh_share_of(m, it->rows).count * it->row_bytes;
                MESH_FOR(m, i, bytes) ((uint8_t *)part)[len + i] = data[i];
                len += bytes;
            }}
            return len;""",
        apply="MESH_FOR(m, i, len) ((uint8_t *)state)[i] = ((uint8_t *)result)[i]; return false;",
        output=f"""{known} uint64_t bytes = 0; if (m->thread != 0) return;
            {each} for (uint32_t d = 0; d < it->dimensions; d++) *output++ = it->shape[d];
            {each} bytes += it->rows * it->row_bytes;
            for (uint64_t i = 0; i < bytes; i++) output[i] = ((const uint8_t *)state)[i];""",
    )


def assert_echoed(ended, arrays):
    plain = [np.asarray(it, it.dtype.newbyteorder("<")) for it in arrays]
    expected = [n for it in plain for n in it.shape] + [b for it in plain for b in it.tobytes()]
    assert [float(line) for line in ended.stdout.split()] == expected


@pytest.mark.parametrize("save", ["savez", "savez_compressed", "safetensors"])
def test_a_bundle_keeps_every_type_shape_and_bit(tmp_path, save):
    random, shapes = np.random.default_rng(1), [(), (5,), (2, 3), (2, 1, 3, 2), (0, 4)]
    arrays = {
        f"x{kind}": np.asarray(random.uniform(0, 100, shapes[at % 5])).astype(code)
        for at, (code, kind) in enumerate(TYPES.items())
    }
    arrays["xF64"] = np.array([np.nan, np.inf, -np.inf, -0.0])
    if save == "safetensors":
        safetensors.numpy.save_file(arrays, path := tmp_path / "all.safetensors", {"by": "us"})
    else:
        arrays["xF32"] = np.asfortranarray(random.normal(size=(2, 3, 4)).astype(">f4"))
        arrays["xC128"] = np.array([1 + 2j, 3 - 4j], ">c16")
        getattr(np, save)(path := tmp_path / "all.npz", **arrays, words=np.array(["a"]))
    program = echo(tmp_path / "echo.cu", {name: name[1:] for name in arrays})
    ended = succeed(*local(1), "run", program, f"--input={path}")
    assert_echoed(ended, arrays.values())
    assert ("leaving out" in ended.stderr) == (save != "safetensors")


@on_both_backends
def test_shares_of_an_input_add_up_to_it(tmp_path, gpus):
    array = np.arange(7 * 3 * 5, dtype="i2").reshape(7, 3, 5)
    np.save(tmp_path / "a=b.npy", array)
    program = echo(tmp_path / "echo.cu", {"x": "ANY_TYPE"}, "MESH_SHARED")
    ended = succeed(*local(3), "run", program, f"--input=x={tmp_path}/a=b.npy", gpus=gpus)
    assert_echoed(ended, [array])


def test_a_table_can_have_a_name_and_a_file_an_equals_sign(tmp_path):
    (table := tmp_path / "k=2.csv").write_text("a,b,c\n1,2,x\n3,4,y\n")
    program = echo(tmp_path / "echo.cu", {"t": "F64"})
    ended = succeed(*local(1), "run", program, f"--input=t={table}", "--columns=b,a")
    assert_echoed(ended, [np.array([[2.0, 1], [4, 3]])])
    ended = succeed(*local(1), "run", "kmeans", f"--input={table}", "--columns=1", "--set=k=1")
    assert ended.stdout == "2.0\n"


def test_wrong_inputs_are_named(tmp_path):
    np.save(x := tmp_path / "x.npy", np.zeros(300))
    np.savez(bundle := tmp_path / "x.npz", x=np.zeros(300, "f4"))
    safetensors.numpy.save_file({"x": np.zeros(300, "f4")}, tensors := tmp_path / "x.safetensors")
    succeed("program", "build", echo(tmp_path / "e.cu", {"x": "F32"}), "-o", tmp_path / "e.mesh")

    def refusal(code, *inputs):
        return fail(code, *local(1), "run", tmp_path / "e.mesh", *(f"--input={i}" for i in inputs))

    assert "holds float64, and must hold float32" in refusal(2, f"x={x}")
    assert "needs an input called x, and has only y" in refusal(2, f"y={x}")
    assert "asks for no input called y" in refusal(2, bundle, f"y={x}")
    assert "two inputs are called x" in refusal(1, bundle, tensors)
    assert "only one --input can go without a name" in refusal(2, x, x)
    for path, words in [(x, "it ends after"), (bundle, "no whole .npz"), (tensors, "ends after")]:
        path.write_bytes(path.read_bytes()[:-100])
        assert words in refusal(1, f"x={path}")


def test_hosts_puts_a_program_on_some_members(up):
    fleet = up(3)
    succeed(*on(fleet), "start", ROOT / "tests/data/counter.cu", "--hosts=1,2", "--period=1ms")
    fleet.restart(2)
    await_steps(fleet, [1, 2], more=500)
    [listed] = json.loads(succeed(*on(fleet), "list", "--json").stdout)
    assert [it["id"] for it in listed["members"]] == [1, 2]
    assert "7 is no member" in fail(2, *on(fleet), "run", EXAMPLES / "histogram.cu", "--hosts=7")


@on_both_backends
def test_conjugate_gradients_solve_a_sparse_system(tmp_path, gpus):
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(12, 12))
    matrix, b = scipy.sparse.kronsum(line, line).tocsr(), np.random.default_rng(2).normal(size=144)
    scipy.sparse.save_npz(tmp_path / "A.npz", matrix)
    np.save(tmp_path / "b.npy", b)
    inputs = [f"--input=A={tmp_path}/A.npz", f"--input=b={tmp_path}/b.npy"]
    ended = succeed(*local(3), "run", EXAMPLES / "conjugate_gradients.cu", *inputs, gpus=gpus)
    x = np.array(ended.stdout.split(), float)
    np.testing.assert_allclose(x, np.linalg.solve(matrix.toarray(), b), rtol=0, atol=1e-8)


@on_both_backends
def test_the_server_answers_each_request_once_through_a_kill(up, tmp_path, gpus):
    assert len((EXAMPLES / "serve.cu").read_text().splitlines()) < 100
    fleet, random = up(3, gpus=gpus), np.random.default_rng(3)
    net = {"up": random.normal(size=(50, 16)), "down": random.normal(size=(50, 4))}
    safetensors.numpy.save_file(
        {k: v.astype("f4") for k, v in net.items()}, tmp_path / "n.safetensors"
    )
    ports = ["--port=in:requests:64", "--port=out:replies:16"]
    succeed(*on(fleet), "start", EXAMPLES / "serve.cu", f"--input={tmp_path}/n.safetensors", *ports)
    requests, replies = random.normal(size=(2, 150, 16)).astype("f4") / 4, [[], []]

    def ask(member):
        dir = fleet.dirs[member]
        with (
            meshd.Port("requests", "writer", dir=dir) as to,
            meshd.Port("replies", "reader", dir=dir) as of,
        ):
            for request in requests[member]:
                to.write(request)
            for _ in requests[member]:
                of.wait(PATIENCE)
                of.read(reply := np.empty(4, "f4"))
                replies[member].append(reply)

    askers = [threading.Thread(target=ask, args=[member]) for member in range(2)]
    for asker in askers:
        asker.start()
    eventually("a reply", lambda: replies[0])
    fleet.restart(2)
    for asker in askers:
        asker.join()
    expected = np.tanh(requests @ net["up"].T) @ net["down"]
    np.testing.assert_allclose(replies, expected, rtol=0, atol=1e-4)
    await_steps(fleet, [0, 1, 2])
    for dir in fleet.dirs[:2]:
        with meshd.Port("replies", "reader", dir=dir) as port:
            assert port.read(np.empty(4, "f4")) is None
