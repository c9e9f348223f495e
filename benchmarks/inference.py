"""Inference speed beside PyTorch and ONNX Runtime, as ratios from one run."""

import argparse
import copy
import functools
import os
import tempfile

import onnxruntime
import torch
import torchvision
import transformers
from timing import Call, seconds_per_call

import poptorch


class Bert(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.AutoModel.from_config(transformers.BertConfig())

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens).last_hidden_state


MODELS = {
    "ResNet-50": (torchvision.models.resnet50, lambda n: torch.randn(n, 3, 224, 224)),
    "BERT-base": (Bert, lambda n: torch.randint(30000, (n, 128))),
}


def in_pytorch(model: torch.nn.Module, x: torch.Tensor, with_compile: bool) -> dict[str, Call]:
    calls: dict[str, Call] = {"eager": functools.partial(model, x)}
    if x.dim() == 4:
        model = copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = x.contiguous(memory_format=torch.channels_last)
        calls["channels-last"] = functools.partial(model, x)
    if with_compile:
        calls["torch.compile"] = functools.partial(torch.compile(model, dynamic=False), x)
    return calls


def in_onnx_runtime(model: torch.nn.Module, x: torch.Tensor) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.onnx")
        torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    return functools.partial(session.run, None, {"x": x.numpy()})


@torch.no_grad()
def measure(name: str, batch: int, with_compile: bool) -> None:
    model, x = MODELS[name][0]().eval(), MODELS[name][1](batch)
    peers = in_pytorch(model, x, with_compile)
    ours = functools.partial(poptorch.inferenceModel(copy.deepcopy(model)), x)
    want = model(x)
    torch.testing.assert_close(ours(), want, rtol=0, atol=1e-4 * want.abs().max().item())
    seconds = seconds_per_call(peers | {"tremula": ours, "onnx": in_onnx_runtime(model, x)})
    best = min(peers, key=seconds.__getitem__)
    print(
        f"| {name} | {batch} | {seconds['tremula'] * 1e3:,.0f} | "
        f"{seconds[best] / seconds['tremula']:.2f} | {best} | "
        f"{seconds['onnx'] / seconds['tremula']:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    args = parser.parse_args()
    print("| Model | Batch | ms a call | Times the best PyTorch | Which is | Times ONNX Runtime |")
    print("|---|---|---|---|---|---|")
    for name in args.only:
        for batch in (1, 16):
            measure(name, batch, not args.no_compile)


if __name__ == "__main__":
    main()
