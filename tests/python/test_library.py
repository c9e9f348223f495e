"""libtremula as it is installed, and the example that uses it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tremula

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


VARYING = r"""
#include <iostream>
#include <tremula.hpp>

void attempt(const auto& call) {
  try {
    call();
  } catch (const tremula::Error& error) {
    std::cout << error.status << ' ' << error.what() << '\n';
  }
}

int main(int, char** paths) {
  tremula::Model model(paths[1]);
  const tremula_axis axis = model.axis(TREMULA_INPUTS, 0, 0);
  std::cout << axis.name << ' ' << axis.min << ' ' << axis.max << '\n';
  std::vector<float> positive(model.outputs()[0].shape[0]), total(2);
  const std::vector outputs = {tremula::as_tensor(positive, model.outputs()[0]),
                               tremula::as_tensor(total, model.outputs()[1])};
  for (int64_t rows : {1, 9, 3, 0, 8}) {
    std::vector<float> x;
    for (int k = 0; k < 2 * rows; ++k) x.push_back(k % 3 ? k : -k);
    const std::vector<int64_t> shape = {rows, 2};
    attempt([&] {
      const DLTensor input = tremula::as_tensor(x, model.inputs()[0], shape);
      const auto shapes = model.run_varying({input}, outputs);
      for (int k = 0; k < shapes[0][0]; ++k) std::cout << positive[k] << ' ';
      std::cout << "| " << total[0] << ' ' << total[1] << '\n';
    });
  }
  model.save(paths[3]);
  std::vector<float> x(16, 1);
  attempt([&] { model.run({tremula::as_tensor(x, model.inputs()[0])}, outputs); });
  attempt([&] { model.axis(TREMULA_OUTPUTS, 0, 1); });

  tremula::Model mean(paths[2]);  // its output has a fixed shape
  std::span row(positive.data(), 2);
  const std::vector<int64_t> shape = {1, 2};
  mean.run({tremula::as_tensor(row, mean.inputs()[0], shape)}, {outputs[1]});
  std::cout << total[0] << ' ' << total[1] << '\n';
}
"""


def test_cpp_runs_an_export_whose_sizes_vary(prefix, tmp_path):
    program, mean, saved = (tmp_path / name for name in ("main", "mean", "saved"))
    shapes = [{0: torch.export.Dim("rows", max=8)}]
    tremula.export(lambda x: x.mean(0), mean, torch.ones(3, 2), dynamic_shapes=shapes)
    (tmp_path / "main.cpp").write_text(VARYING)
    folder = next(prefix.glob("**/libtremula.so")).parent
    flags = run("pkgconf", "--cflags", "--libs", "tremula", PKG_CONFIG_PATH=f"{folder}/pkgconfig")
    run("c++", "-std=c++20", "-Werror", f"{program}.cpp", "-o", program, *flags.split())
    stored = ROOT / "tests/python/data/version_3.tremula"
    printed = run(program, stored, mean, saved, LD_LIBRARY_PATH=str(folder)).splitlines()

    total, wanted = torch.tensor([-3, 6]), ["rows 1 8"]
    for rows in 1, 9, 3, 0, 8:
        if 1 <= rows <= 8:
            x = torch.tensor([k if k % 3 else -k for k in range(2 * rows)]).view(rows, 2)
            total += x.sum(0)
            wanted.append(" ".join(map(str, [*x[x > 0].tolist(), "|", *total.tolist()])))
        else:
            wanted.append(f"1 'x' has shape [{rows},2], but its axis 0 must be rows, from 1 to 8.")
    wanted.append("1 The shape of 'positive' varies. Use tremula_run_varying.")
    assert printed == [*wanted, "1 There is no such axis.", "1 2"]
    assert tremula.load(saved).state_dict()["total"].tolist() == total.tolist()
