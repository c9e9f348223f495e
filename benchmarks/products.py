"""Races matrix products of many shapes against MKL, oneDNN and ONNX Runtime.

A `weight` is the same in each call, so a contender may prepare it. The others are inputs, and `t`
marks one that lies transposed in memory.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import onnx
import onnxruntime
import torch
from timing import Call, seconds_per_call
from torch import nn

import poptorch

# Rows, depth and columns.
SHAPES = [
    *((1, 2048, 2048), (8, 1024, 4096), (49, 512, 2048), (128, 768, 3072), (197, 768, 192)),
    *((256, 256, 256), (500, 1000, 300), (1024, 1024, 1024), (2048, 2048, 2048)),
    *((3136, 64, 256), (12544, 32, 16), (4096, 256, 688), (384, 4096, 384), (64, 25088, 64)),
]
FORMS = ["x @ weight", "x @ y", "x @ yt", "xt @ y"]


class Product(nn.Module):
    def __init__(self, form: str, weight: torch.Tensor) -> None:
        super().__init__()
        self.form = form
        self.weight = nn.Parameter(weight.clone(), False)

    def forward(self, x: torch.Tensor, *given: torch.Tensor) -> torch.Tensor:
        y = given[0] if given else self.weight
        return (x.T if self.form == "xt @ y" else x) @ (y.T if self.form == "x @ yt" else y)


def onnx_runtime(form: str, x: torch.Tensor, y: torch.Tensor) -> Call:
    def described(name: str, shape: tuple[int, ...] | None) -> onnx.ValueInfoProto:
        element = onnx.helper.np_dtype_to_tensor_dtype(x.numpy().dtype)
        return onnx.helper.make_tensor_value_info(name, element, shape)

    feeds = {"x": x.numpy()} | ({} if form == "x @ weight" else {"y": y.numpy()})
    flags: dict[str, Any] = {"transA": int(form == "xt @ y"), "transB": int(form == "x @ yt")}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Gemm", ["x", "y"], ["z"], **flags)],
        "product",
        [described(name, array.shape) for name, array in feeds.items()],
        [described("z", None)],
        [] if "y" in feeds else [onnx.numpy_helper.from_array(y.numpy(), "y")],
    )
    versions = {"ir_version": 9, "opset_imports": [onnx.helper.make_opsetid("", 18)]}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    model = onnx.helper.make_model(graph, **versions).SerializeToString()
    session = onnxruntime.InferenceSession(model, options)
    return lambda: session.run(None, feeds)


def contenders(form: str, rows: int, depth: int, columns: int) -> dict[str, Callable[[], object]]:
    x = torch.randn((depth, rows) if form == "xt @ y" else (rows, depth))
    y = torch.randn((columns, depth) if form == "x @ yt" else (depth, columns))
    arguments = [x] if form == "x @ weight" else [x, y]
    model = Product(form, y)
    ours = poptorch.inferenceModel(model)
    torch.testing.assert_close(ours(*arguments), model(*arguments), rtol=0, atol=1e-5 * depth)
    calls = {"MKL": lambda: model(*arguments), "ONNX Runtime": onnx_runtime(form, x, y)}
    linear = torch.ops.mkldnn._linear_pointwise  # which takes only these forms
    if form in ("x @ weight", "x @ yt") and x.dtype == torch.float32:
        weight = y if form == "x @ yt" else torch.ops.mkldnn._reorder_linear_weight(y.T, rows)
        calls["oneDNN"] = lambda: linear(x, weight, None, "none", [], "")
    return calls | {"Tremula": lambda: ours(*arguments)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--float64", action="store_true", help="which oneDNN lacks")
    if parser.parse_args().float64:
        torch.set_default_dtype(torch.float64)
    print(f"{'Times the best peer':20}" + "".join(f"{form:>12}" for form in FORMS))
    ratios = []
    for shape in SHAPES:
        for form in FORMS:
            seconds = seconds_per_call(contenders(form, *shape), rounds=5, seconds=0.04)
            ours = seconds.pop("Tremula")
            ratios.append(min(seconds.values()) / ours)
        row = "".join(f"{ratio:12.2f}" for ratio in ratios[-len(FORMS) :])
        print(f"{' x '.join(map(str, shape)):20}{row}", flush=True)
    print(f"Mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
