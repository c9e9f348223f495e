"""libtremula as it is installed, and the example that uses it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CMAKE = Path(sys.executable).with_name("cmake")


def run(*command, **variables):
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def accuracy(output):
    return float(re.search(r"accuracy +([\d.]+)%", output)[1])


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run(CMAKE, "--install", ROOT / "build", "--component", "library", "--prefix", folder)
    return folder


def test_the_example_trains_and_python_resumes(prefix, tmp_path):
    demo = sys.executable, ROOT / "examples/fashion_mnist.py"
    run(*demo, "--export", tmp_path)
    run(CMAKE, "-S", ROOT / "examples/cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run(CMAKE, "--build", tmp_path)
    trained = accuracy(run(tmp_path / "fashion_mnist", tmp_path, "2"))
    resumed = accuracy(run(*demo, "--resume", tmp_path / "trained.poptorch", "--epochs", "1"))
    assert 82 < trained < resumed + 0.5


def test_c_finds_it_through_pkg_config(prefix, tmp_path):
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include <tremula.h>
        int main(void) {
          tremula_model* model;
          if (tremula_load("absent", &model) != TREMULA_OK) puts(tremula_last_error());
          return 0;
        }""")
    [library] = prefix.glob("**/libtremula.so")
    folder = library.parent
    flags = run("pkgconf", "--cflags", "--libs", "tremula", PKG_CONFIG_PATH=f"{folder}/pkgconfig")
    program = tmp_path / "main"
    run("cc", "-std=c99", "-pedantic", "-Werror", f"{program}.c", "-o", program, *flags.split())
    assert run(program, LD_LIBRARY_PATH=str(folder)).startswith("Cannot read absent")
    assert "llvm" not in run("nm", "--dynamic", "--defined-only", library)


@pytest.mark.parametrize("name", ["TREMULA_THREADS", "TREMULA_VECTORS"])
def test_a_wrong_setting_is_the_users_error(name):
    source = """if True:
        import ctypes, sys
        library, model = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
        library.tremula_last_error.restype = ctypes.c_char_p
        status = library.tremula_load(sys.argv[2].encode(), ctypes.byref(model))
        print(status, library.tremula_last_error().decode())"""
    files = ROOT / "build/libtremula.so", ROOT / "tests/python/data/version_2.tremula"
    assert run(sys.executable, "-c", source, *files, **{name: "0"}).startswith(f"1 {name} is '0'")
