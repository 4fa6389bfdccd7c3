"""The C library as it is installed."""

import os
import re
from pathlib import Path

import pytest
from harness import PREFIX, ROOT, build, pkg_config, run

CASES = ROOT / "tests/bindings/cases.c"
EXAMPLES = ROOT / "meshd-uring/c/examples"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return build(tmp_path_factory.mktemp("c") / "cases", CASES)


@pytest.mark.parametrize(
    "name", re.findall(r"^    CASE\((\w+)\);", CASES.read_text(), re.MULTILINE)
)
def test_case(cases, up, name):
    assert run(cases, name, *up(2).dirs) == "passed\n"


def test_the_shared_library_exports_just_what_the_header_declares():
    header = (PREFIX / "include/meshd.h").read_text()
    symbols = run("nm", "--dynamic", "--defined-only", "-j", PREFIX / "lib/libmeshd.so")
    assert set(symbols.split()) == set(re.findall(r"\b(meshd_\w+)\(", header))


@pytest.mark.parametrize("language", [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]])
def test_the_headers_are_standard(language, tmp_path):
    source = tmp_path / "source"
    source.write_text("#include <meshd_kernel.h>\n")
    strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"]
    run("cc", *language, *strict, *pkg_config("--cflags"), source)


def test_the_static_library_needs_no_file_beside_the_program(up, tmp_path):
    program = tmp_path / "total"
    flags = pkg_config("--static", "--cflags", "--libs")
    flags[flags.index("-lmeshd")] = "-l:libmeshd.a"
    run("cc", "-o", program, EXAMPLES / "total.c", *flags)
    assert "libmeshd" not in run("readelf", "--dynamic", program)
    assert up(1).start(0, program).finish() == "10000\n"


def test_the_kernel_example_builds_for_old_and_new_gpus(tmp_path):
    cuda = Path(os.environ["MESH_TEST_CUDA"])
    targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (75, 90, 120)]
    flags = [*targets, "--Werror=all-warnings", f"-L{cuda}/lib", *pkg_config("--cflags", "--libs")]
    run(
        cuda / "bin/nvcc",
        "--keep",
        f"--keep-dir={tmp_path}",
        "-o",
        tmp_path / "total",
        EXAMPLES / "total.cu",
        *flags,
    )
    ptx = (tmp_path / "total.compute_75.ptx").read_text()
    assert "ld.acquire.sys" in ptx and "st.release.sys" in ptx
    # Such a load may give what the daemon has since replaced.
    assert "ld.global.nc" not in ptx
