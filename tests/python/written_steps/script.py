"""Writes a whole script: definitions, a step, and then calls with changes between them."""

import ast
import re

from written_steps.writer import Scope, Writer

MODULES = (
    "collections contextlib contextvars copy dataclasses enum functools importlib itertools json "
    "math pickle random statistics sys types weakref torch"
)
IMPORTS = {name: f"import {name}" for name in MODULES.split()} | {
    "np": "import numpy as np",
    "nn": "from torch import nn",
    "F": "from torch.nn import functional as F",
    "checkpoint": "from torch.utils.checkpoint import checkpoint",
}
ARGUMENTS = {"z": "array", "k": "number", "n": "ints", "y": "grid", "x": "grid"}
OBSTACLE_SHARE = 0.1  # other parts of the grammar, such as hooks, keep more steps uncompiled
STEADY_CALLS = 6  # enough for a step with an optimizer and a changing number to be compiled

FORMS = [
    "def body(<names>):\n    <lines>\nstep = wrap(body)",
    "def body(<names>):\n    <lines>\nstep = wrap(body)",
    "class Task:\n    def run(self, <names>):\n        <lines>\nstep = wrap(Task().run)",
    "class Net(nn.Module):\n    def forward(self, <names>):\n        <lines>\nstep = wrap(Net())",
]
# A result, and how the caller reads its items.
RESULTS = [
    ("({0}, {1}, {2})", ["r[0]", "r[1]", "r[2]"]),
    ("[{0}, ({1}, {2})]", ["r[0]", "r[1][0]", "r[1][1]"]),
    ("dict(a={0}, b={1}, c={2})", ["r['a']", "r['b']", "r['c']"]),
    ("types.SimpleNamespace(a={0}, b={1}, c={2})", ["r.a", "r.b", "r.c"]),
]
# What the caller does with two results <a> and <b> that have a graph.
HABITS = [
    "(<a>.sum() + <b>.square().sum()).backward()",
    "<b>.sum().backward()",
    "<a>.retain_grad()\n(<a>.square().sum() + <b>.sum()).backward()",
    "<a>.register_hook(lambda g: g * 2)\n<b>.sum().backward()",
    "<a>.sum().backward(retain_graph=<True|False>)\n<b>.sum().backward()",
    "g = torch.autograd.grad(<b>.sum(), <a>, allow_unused=True)",
    "<a>.mul_(0.5)\n<b>.sum().backward()",
    "<change>\n(<a> * <b>).sum().backward()",
    "optimizer.zero_grad()\n(<a> + <b>).square().mean().backward()\noptimizer.step()",
    "g = torch.autograd.grad(<b>.square().sum(), parameters, create_graph=True, allow_unused=True)"
    "\nsum(each.square().sum() for each in g if each is not None).backward()",
    "g = torch.autograd.grad(<b>, parameters, torch.eye(4), is_grads_batched=True, "
    "allow_unused=True)",
]
ODD_TENSORS = [
    "<usual> * <0|-1|512|-512>",
    "<usual> * <0|-1|512|-512>",
    "-<usual>.abs()",
    "<usual> * torch.tensor([1, <math.nan|math.inf|-math.inf>, 1, 1])",
    "<usual> * math.nan",
    "<usual>.<double()|requires_grad_()|repeat(2)[::2]|repeat(2, 1)>",
]
ODD = {
    "x": ODD_TENSORS,
    "y": [*ODD_TENSORS, "<x|x[:]>"],
    "z": ["<usual> * <0|-1|math.nan>", "<usual>[::-1]"],
    "n": ["<usual> <* 0|+ 3|- 4|* 100>", "<usual>.int()"],
    "k": ["<0|0.0|-0.0|-1|-2.5|True|1024|1024.0>", "<math.nan|math.inf|np.float64(2)|None>"],
}
ODD_AT_FIRST = {
    "x": ["-<usual>.abs()", "<usual> * 0", "<usual> * 512"],
    "n": ["<usual>", "<usual> * 0", "<usual> + 3"],
    "k": ["<usual>", "0", "-1.5"],
}
MODES = ["torch.no_grad()", "torch.no_grad()", "torch.inference_mode()"]
SURROUNDINGS = [
    "torch.manual_seed(1)",
    "torch.use_deterministic_algorithms(True)",
    "torch.set_default_dtype(torch.float64)",
]


def mentions(source, name):
    return re.search(rf"(?<![\w.]){name}\b", source) is not None


def write_step(writer, has_flows):
    """Gives the step's body, and the caller's names for the results that have a graph."""
    scope = Scope(dict(ARGUMENTS), 2, is_step=True)
    purpose = writer.choose(["compute", "compute", "train", "forward"])
    kinds = [writer.statement] * writer.random.randint(1, 3)
    if has_flows:
        kinds += [writer.flow] * writer.random.randint(1, 2)
    if writer.chance(OBSTACLE_SHARE):
        kinds.append(writer.obstacle)
    if writer.chance(0.4 if purpose == "train" else 0.1):
        kinds.append(writer.backward)
    writer.random.shuffle(kinds)
    if purpose == "train":
        update = writer.training_loop if has_flows and writer.chance(0.5) else writer.update
        kinds += [update] * writer.choose([1, 1, 1, 2])
    lines = [kind(scope) for kind in kinds]

    # All variables are returned, so that no statement is dead.
    shown = [*list(scope.variables)[len(ARGUMENTS) :], writer.fill("<other>", scope.inner())]
    result, names = writer.choose(RESULTS)
    if purpose == "forward":
        lines.append(writer.declare("features = <graph>", "features=graph", scope))
        items = ["features", writer.fill("<graph>", scope)]
    else:
        items = [writer.fill(writer.choose(["<other>", "<real>", "<float>"]), scope), "None"]
    lines.append("return " + result.format(*items, f"[{', '.join(shown)}]"))
    return "\n".join(lines), names[:2] if purpose == "forward" else []


class Caller:
    """Writes the calls. Usual data keeps its signs, so that most branches stay as recorded."""

    def __init__(self, writer, names, graphs):
        self.writer, self.choose = writer, writer.choose
        self.names, self.graphs = names, dict(zip("ab", graphs))
        self.habit = self.choose(HABITS) if graphs else self.choose(["", "", "kept.append(r)"])
        self.k = self.choose(["2", "0.5", "{}", "{} / 4", "{} / 4", "np.float64({} / 4)"])
        self.calls = 0

    def usual(self, name):
        if name == "k":
            return self.k.format(self.calls)
        if name == "n":
            return f"torch.tensor({[self.choose([1, 2, 3]) for _ in range(4)]})"
        sizes = [self.choose([0.75, 1.0, 1.25, 1.5, 2.0]) for _ in range(3)]
        maker = "np.float32" if name == "z" else "torch.FloatTensor"
        return f"{maker}({[*sizes, self.choose([-0.25, -0.5])]})"

    def argument(self, name, odd):
        if name not in ODD:
            return name
        return f"{name} := {self.writer.fill(odd.get(name, '<usual>'), usual=self.usual(name))}"

    def change(self):
        return self.writer.fill(self.choose(self.writer.changes or SURROUNDINGS))

    def call(self, odd=None, mode=None, habit=None):
        self.calls += 1
        call = f"r = step({', '.join(self.argument(name, odd or {}) for name in self.names)})"
        if mode:
            return [f"with {mode}:\n    {call}"]
        habit = habit or self.habit
        return [call, self.writer.fill(habit, change=self.change, **self.graphs)]

    def repeat(self, count, **options):
        return [line for _ in range(count) for line in self.call(**options)]

    def odd_data(self):
        name = self.choose([name for name in self.names if name in ODD])
        return self.call(odd={name: self.choose(ODD[name])})

    def start(self):
        """Some steps are compiled on odd data, so that the recorded call takes their handlers."""
        if self.writer.chance(0.8):
            return self.repeat(STEADY_CALLS)
        odd = {name: self.choose(templates) for name, templates in ODD_AT_FIRST.items()}
        return self.repeat(STEADY_CALLS, odd=odd) + self.call()

    def changed_state(self):
        return [self.change(), *self.repeat(self.choose([1, 2, 4]))]

    def other_use(self):
        count = self.choose([1, 4])
        if self.graphs and self.writer.chance(0.5):
            return self.repeat(count, habit=self.choose(HABITS))
        if self.writer.chance(0.3):
            return [self.choose(SURROUNDINGS), *self.repeat(count)]
        return self.repeat(count, mode=self.choose(MODES))

    def lines(self):
        """Odd data comes first, while the step is surely compiled, and also after the changes."""
        episodes = [self.odd_data] * self.choose([0, 1, 2, 3])
        episodes += [self.changed_state] * min(len(self.writer.changes), self.choose([1, 2]))
        episodes += [self.choose([self.other_use, self.odd_data])]
        if self.writer.chance(0.4):
            self.writer.random.shuffle(episodes)
        return self.start() + [line for episode in episodes for line in episode()]


def write_script(random, has_flows=False):
    """A script that needs `wrap`, and pytest's `MonkeyPatch` as `patch`."""
    writer = Writer(random)
    body, graphs = write_step(writer, has_flows)
    if graphs or mentions(body, "optimizer") or mentions(body, "parameters"):
        writer.optimizer()
    names = ["x", *(name for name in "yznk" if mentions(body, name)), *writer.arguments]
    step = writer.fill(random.choice(FORMS), names=", ".join(names), lines=body)
    source = "\n".join([*writer.sources, "kept = []", step, *Caller(writer, names, graphs).lines()])
    imports = [line for name, line in IMPORTS.items() if mentions(source, name)]
    return ast.unparse(ast.parse("\n".join([*imports, source])))
