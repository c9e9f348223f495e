"""Published architectures in float32, as multiples of the fastest other way to run them.

Training races eager PyTorch in both layouts, with a fused AdamW. Inference, at batch 1, also races
ONNX Runtime and OpenVINO.
"""

import argparse
import copy
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator

import onnxruntime
import openvino
import torch
from published_models import CLASSES, MODELS, Model
from timing import Call, seconds_per_call
from torch import nn
from workloads import Classifier

import poptorch


def ports(
    model: nn.Module, x: torch.Tensor, with_compile: bool
) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    yield "eager", copy.deepcopy(model), x
    if x.dim() == 4:
        model = copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        yield "channels-last", model, (x := x.contiguous(memory_format=torch.channels_last))
    if with_compile:
        (compiled := copy.deepcopy(model)).compile(dynamic=False)
        yield "torch.compile", compiled, x


def training(row: Model, with_compile: bool) -> tuple[dict[str, Call], Call]:
    model, x = Classifier(row.network()), row.inputs(row.training_batch)
    labels = torch.randint(CLASSES, (len(x),))

    def step(port: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := port(x, labels)).backward()
        optimizer.step()
        return loss.detach()

    peers: dict[str, Call] = {}
    for name, port, inputs in ports(model, x, with_compile):
        optimizer = torch.optim.AdamW(port.parameters(), 1e-5, fused=True)
        peers[name] = functools.partial(step, port, optimizer, inputs)
    ours = poptorch.trainingModel(model, None, poptorch.optim.AdamW(model.parameters(), 1e-5))
    return peers, functools.partial(ours, x, labels)


def inference(row: Model, with_compile: bool) -> tuple[dict[str, Call], Call]:
    model, x = row.network().eval().requires_grad_(False), row.inputs(1)
    peers: dict[str, Call] = {
        name: functools.partial(port, inputs)
        for name, port, inputs in ports(model, x, with_compile)
    }
    exported = torch.onnx.export(model, (x,), input_names=["x"], verbose=False)
    assert exported
    file, threads = exported.model_proto.SerializeToString(), torch.get_num_threads()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    peers["ONNX Runtime"] = functools.partial(session.run, None, {"x": x.numpy()})
    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
    }
    compiled = core.compile_model(core.read_model(file), "CPU", settings)
    peers["OpenVINO"] = functools.partial(compiled, x.numpy())
    return peers, functools.partial(poptorch.inferenceModel(model), x)


def race(name: str, peers: dict[str, Call], ours: Call) -> float:
    start, got = time.perf_counter(), ours()
    first_call = time.perf_counter() - start
    wanted = torch.as_tensor(peers["eager"]())
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-3 * wanted.abs().max().item())
    seconds = seconds_per_call(peers | {"Tremula": ours}, seconds=0.2)
    best = min(peers, key=seconds.__getitem__)
    ratio = seconds[best] / seconds["Tremula"]
    times = f"{seconds['Tremula'] * 1e3:,.1f} ms, first call {first_call:.1f} s"
    print(f"{name}: {ratio:.2f} times {best}; {times}", flush=True)
    return ratio


def main() -> None:
    jobs = {"training": training, "inference": inference}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--compile", action="store_true", help="also race torch.compile")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["XDG_CACHE_HOME"] = empty_cache
        ratios = [race(name, *jobs[args.job](MODELS[name], args.compile)) for name in args.names]
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
