"""Templates of expressions and statements. `Writer.fill` explains their notation.

Compiled code may round otherwise than PyTorch. So the types tell exact values, which come from
data on a binary grid, from rounded ones, and only exact values may be compared, cut or divided by.

    flag     a bool
    count    an int
    number   an exact int, float, bool or np.float64
    float    a rounded number
    ints     four integers in a tensor
    grid     four exact floats in a tensor
    array    like grid, in a NumPy array
    real     four rounded floats in a tensor
    graph    like real, and it requires a gradient
    other    any value, which is only returned or stored
"""

CONSTANTS = {
    "flag": ["True", "False"],
    "count": ["0", "1", "2", "3", "-1", "5"],
    "number": ["0.5", "1.0", "1.5", "2", "-0.25", "0.75", "1", "3.0", "np.float64(0.25)"],
    "float": ["0.1", "0.9", "-0.3", "1.7"],
    "ints": ["torch.tensor([<0|1|3>, 2, <0|1>, <1|2|3>])"],
    "grid": ["torch.tensor([<0.5|1.|-1.>, <0.|2.|0.25>, 1.5, <-0.5|0.75>])"],
    "array": ["np.float32([0.5, <1|2>, -1, 0.25])"],
    "real": ["torch.linspace(<-1|0.1|0.3>, <0.7|1.1>, 4)"],
    "other": ["None"],
}

# These lead to an argument or a layer in a few steps, and so end the recursion.
LEAVES = {
    "flag": ["<number> > 0", "<grid>.sum() > 0", "<grid>.isfinite().all().item()"],
    "count": ["(<grid> > 0).sum().item()", "<ints>.<max|sum>().item()"],
    "number": ["<grid>.<sum|max|mean>().item()", "float(<grid>[<0|1|2>])"],
    "float": ["<real>.<mean|norm>().item()", "<number> / 3"],
    "ints": ["(<grid> > 0).long()"],
    "grid": ["<const grid>", "torch.arange(4.0)"],
    "array": ["<const array>"],
    "real": ["<grid>.<tanh|sigmoid>()", "<grid> / 3"],
    "graph": ["<layer>(<grid>)"],
    "other": ["<number>", "<float>", "<real>"],
}

EXPRESSIONS = {
    "flag": [
        "<number> <compare> <number>",
        "<count> <compare> <count>",
        "<flag> <and|or> <flag>",
        "not <flag>",
        "bool(<number>)",
        "math.<isnan|isfinite|isinf>(<number>)",
        "bool((<grid> <compare> <number>).<any|all>())",
        "isinstance(<number>, <float|int|np.floating>)",
        "type(<number>) is <float|int>",
        "<count> in <(0, 1)|{2, 3}|range(3)>",
        "torch.<is_grad_enabled|are_deterministic_algorithms_enabled>()",
        "<grid>.requires_grad",
    ],
    "count": [
        "<count> <+|-> <count>",
        "<count> <*|//|%|&> <2|3|-2>",
        "<min|max>(<count>, <count>)",
        "<abs|->(<count>)",
        "<int|round|math.floor|math.ceil>(<number>)",
        "int(<flag>)",
        "int(<ints>[<0|-1>])",
        "<grid>.<argmax|argmin>().item()",
        "sum(<ints>.tolist())",
        "np.random.randint(3)",
        "<count> if <flag> else <count>",
    ],
    "number": [
        "<count>",
        "<number> <+|-> <number>",
        "<number> * <const number>",
        "float(<number>) * <number>",
        "<number> / <2|4|-8>",
        "<number> <//|%> <2|0.5|-1.5>",
        "<min|max>(<1|0|1.0|0.5>, <number>)",
        "<min|max>(<number>, <number>)",
        "<abs|-|float|np.float64>(<number>)",
        "bool(<flag>)",
        "min(<number>, 4) ** 2",
        "2 ** (<count> % 5 - 2)",
        "2 ** min(<count> - 1, 4)",
        "round(<number>, 0)",
        "math.copysign(<number>, <count>)",
        "<number> <or|and> <number>",
        "<number> if <flag> else <number>",
        "<sum|max|min>(<grid>.tolist())",
        "np.<mean|sum>([<number>, float(<number>)])",
        "float(<array>.<sum()|max()|item(1)>)",
        "sum(<number $i=count> for $i in range(2))",
        "(<number>, <number>)[<count> % 2]",
        "{'a': <number>}.get(<'a'|'b'>, <number>)",
    ],
    "float": [
        "<number>",
        "<float> <+|-|*> <float>",
        "<float> / <number>",
        "<min|max>(1, 1 / <number>)",
        "<min|max>(<float>, 1.0) * 1.0",
        "math.<tanh|atan>(<float>)",
        "math.<cos|sin>(<count>)",
        "math.<sqrt|log1p>(abs(<number>))",
        "0.9 ** <count>",
        "<graph>.<sum|mean>().item()",
        "float(<real>.sum())",
        "<real>.tolist()[<0|3>]",
    ],
    "ints": [
        "<ints> <+|-|*> <count>",
        "<ints> <%|//> <2|3|-2>",
        "<ints>.clamp(max=<count>)",
        "<ints>.flip(0)",
        "(<grid> <compare> <number>).long()",
        "<grid>.argsort(stable=True)",
        "torch.randint(4, (4,))",
        "torch.randperm(4)",
    ],
    "grid": [
        "<grid> <+|-|*> <grid>",
        "<grid> <+|-|*> <number>",
        "<number> <-|*> <grid>",
        "<grid>.<add|sub>(<grid>, alpha=<number>)",
        "<grid>.clamp(<min|max>=<number>)",
        "<grid>.<abs|relu|neg|floor|clone|detach|contiguous>()",
        "<grid>.<flip|cumsum>(0)",
        "<grid>.view(2, 2).t().reshape(4)",
        "<grid>[<ints> % 4]",
        "<ints>.float()",
        "torch.<from_numpy|as_tensor|tensor|FloatTensor>(<array>)",
        "torch.where(<grid> > <number>, <grid>, <number>)",
        "<grid>.masked_fill(<ints> > 1, <number>)",
        "torch.full((4,), <number>, dtype=torch.float32)",
        "torch.tensor([<number>, 1.0, <number>, 0.5], dtype=torch.float32)",
        "torch.stack([<grid $i=count> for $i in range(2)]).sum(0)",
        "<grid> if <flag> else <grid>",
        "F.dropout(<grid>, 0.5, bool(<flag>))",
    ],
    "array": [
        "<array>",
        "<array>.copy()",
        "<array> <+|-|*> <2|0.5>",
        "<array> <+|-> <array>",
        "(<array> * <number>).astype('float32')",
        "np.<array|asarray|abs|sort>(<array>)",
        "<array>[None].T.reshape(4)",
        "<array>[np.random.<permutation(4)|randint(4, size=4)>]",
        "np.where(<array> > <number>, <array>, <array>)",
        "<grid>.detach().numpy()",
    ],
    "real": [
        "<real> <+|-|*> <real>",
        "<real> <+|*> <float>",
        "<real> * <grid>",
        "<grid> / <number>",
        "<ints> / <count>",
        "<real>.add(<real>, alpha=<float>)",
        "<real>.lerp(<real>, <float>)",
        "<real>.addcmul(<real>, <grid>, value=<float>)",
        "<real>.clamp(<min|max>=<float>)",
        "<real>.<tanh|sigmoid|abs>()",
        "<grid>.softmax(0)",
        "<graph>.detach()",
        "torch.<rand|randn>(4)",
        "torch.randn_like(<real>)",
        "torch.func.grad(lambda v: (v.tanh() * <real>).sum())(<grid>)",
    ],
    "graph": [
        "<layer>(<grid>)",
        "<layer>(<real>)",
        "<layer>(<graph>)",
        "<layer>(<graph>).tanh()",
        "<graph> <+|-|*> <graph>",
        "<graph> <+|*> <real>",
        "<graph> * <float>",
        "<graph> * <number>",
        "<graph>.add(<graph>, alpha=<number>)",
        "<graph>.<tanh|sigmoid|clone>()",
        "<graph>.view(2, 2).view(4)",
        "<graph>[<ints> % 4]",
        "<graph> if <flag> else <graph>",
        "F.dropout(<graph>, 0.5)",
        "checkpoint(<layer>, <graph>, use_reentrant=False)",
        "<function>(<graph>)",
        "<function>(<layer>(<grid>))",
    ],
    "other": [
        "<flag>",
        "<count>",
        "<number>",
        "<ints>",
        "<grid>",
        "<risky>",
        "<array>",
        "<array>.<sum|argmax|tolist>()",
        "<bytes> <+|*|/|-> <number>",
        "<bytes> / (<bytes>.sum().item() + 1)",
        "<bytes> <compare> <count> * 100",
        "<bytes>.clamp(max=<count> * 100)",
        "<ints>.<int|long|bool>() <+|*|/> <number>",
        "<grid>.<half|bfloat16|double>() <+|*|/> <number>",
        "<grid>.add(<ints>.half() * 512, alpha=<number> * 32)",
        "torch.tensor(<number>)",
        "<grid>[<:2|1:|::2|None|0>]",
        "<grid>.<sort|max>(0)",
        "<real>.tolist()",
        "divmod(<number>, <number>)",
        "sorted([<number>, <number>, 1])",
        "[<other>, <other>]",
        "(<other>, None)",
        "{'a': <other>, 'b': <other>}",
        "collections.<deque|UserList>([<other>])",
        "{<count>, 1}",
        "types.SimpleNamespace(a=<other>)",
        "[v for v in (<number>, <real>) if type(v) is float]",
        "torch.autograd.grad(($v := <grid>.detach().requires_grad_())"
        ".clamp(0.5, <number>).sum(), $v)",
    ],
}

# These raise for some data only. Each gives a rounded number, or a tensor of no dimensions.
RISKS = [
    ("ZeroDivisionError", "<float> / <count>"),
    ("ZeroDivisionError", "1 / <number>"),
    ("ZeroDivisionError", "5 <//|%> <count>"),
    ("ArithmeticError", "float(<number>) ** -1"),
    ("OverflowError", "min(math.exp(<number>), 9.0)"),
    ("OverflowError", "min(2.0 ** <number>, 9.0)"),
    ("ValueError", "math.<sqrt|log>(<number>)"),
    ("(ValueError, OverflowError)", "<int|round>(<number>)"),
    ("IndexError", "[0.5, 1.5, 2.5, 3.5][<count>]"),
    ("KeyError", "{1: 0.5, 2: 1.5, 3: 2.5}[<count>]"),
    ("IndexError", "<real>[<ints>].sum().item()"),
    ("IndexError", "<real>[<count>].item()"),
    ("IndexError", "F.embedding(<ints>, <real>[:, None]).sum().item()"),
    ("IndexError", "F.cross_entropy(<real>.expand(4, 4), <ints>).item()"),
    ("RuntimeError", "<real>.gather(0, <ints>).sum().item()"),
    ("RuntimeError", "F.one_hot(<ints>, 4)[0].sum().item()"),
    ("RuntimeError", "(7 // <ints>).sum().item()"),
    ("RuntimeError", "F.binary_cross_entropy(torch.full((4,), 0.25), <grid>.abs() / 2).item()"),
    ("RuntimeError", "torch.multinomial(<grid>.abs(), 1).item()"),
    ("RuntimeError", "torch.bernoulli(<grid>.abs() / 2).sum().item()"),
    ("RuntimeError", "torch.full((1,), <count> * 50, dtype=torch.uint8).item()"),
    ("RuntimeError", "torch.linalg.cholesky(<grid>.abs().diag()).sum().item()"),
    ("ValueError", "torch.distributions.Normal(<real>, <grid>.abs()).entropy().sum().item()"),
]

WORDS = {
    "compare": ["<", "<=", ">", ">=", "==", "!="],
    "bytes": ["(<ints> * 60).to(torch.uint8)"],
    "risky": [template for _, template in RISKS],
    "loss": [
        "<graph>.<sum|mean>()",
        "<graph>.square().mean()",
        "F.mse_loss(<graph>, <real>)",
        "F.cross_entropy(<graph>[None], <ints>[:1])",
        "F.binary_cross_entropy(<graph>.tanh().sigmoid(), <grid>.abs() / 2)",
    ],
}

# A statement, and the variables that it leaves.
STATEMENTS = [
    ("if <flag>:\n    <block>", ""),
    ("if <flag>:\n    <block>\nelse:\n    <block>", ""),
    ("for $i in range(2):\n    <block $i=count>", ""),
    ("for $t in (<grid>, <grid>):\n    <block $t=grid>\n    if <flag>:\n        break", ""),
    ("with torch.no_grad():\n    <block>", ""),
    ("try:\n    $n = <risky>\nfinally:\n    <block>", "$n=float"),
    ("if not math.isfinite(<number>):\n    <return None|raise FloatingPointError>", ""),
    ("print(<number>, <count>, <array>)", ""),
    ("$n = <number>\n$v = <count>\nprint(<f'{$v} {$n:.2f}'|'%d: %.1f' % ($v, $n)>)", "$n=number"),
    ("assert <grid>.abs().max() < 100", ""),
    ("$n = <number>\nfor $v in <grid>.tolist():\n    $n += ($v - $n) / 2", "$n=number"),
    ("$t = <grid>.clone()\n$v = $t[<:2|1:|::2>]\n$v.<mul_|add_|fill_>(<number>)", "$t=grid"),
    ("$t = <grid> + 1\n$v = $t.view(4)\n$t[<count> % 4] = <number>", "$t=grid $v=grid"),
    ("$t = <real>.clone()\n$v = $t\n$v <+=|*=> <real>", "$t=real $v=real"),
    ("$t = <graph> * 2\n$v = $t.view(4)\n$t[:2] *= <number>", "$t=graph $v=graph"),
    ("$t = <layer>(<grid>)\n$v = $t[:]", "$t=graph $v=graph"),
    ("$t = <graph>.tanh()\n$v = <layer>($t)", "$t=graph $v=graph"),
    ("$t = torch.empty(4)\ntorch.<add|mul>(<grid>, <grid>, out=$t)", "$t=grid"),
    ("$t = torch.empty(4).<uniform_|normal_|exponential_>()", "$t=real"),
    ("<grid>.<add_|mul_|clamp_>(<const number>)", ""),
    ("$a = [<number>]\n$b = $a\n$b.append(<number>)\n$n = $a.pop()", "$a=other $n=number"),
    ("$d = {'a': <real>}\n$d.setdefault(<'a'|'b'>, <real>)\n$t = sum($d.values())", "$t=real"),
    ("$n, *$rest = <grid>.tolist()", "$n=number $rest=other"),
    (
        "$n = <number>\ndef $add(v):\n    nonlocal $n\n    $n = $n + <number v=number>\n"
        "$add(<number>)\n$add(<number>)",
        "$n=number",
    ),
    ("$t = <graph> * 1\n$t.register_hook(lambda g: g * <number>)", "$t=graph"),
    ("$t = <graph> * 1\n$t.register_hook(lambda g: <log>.append(g.sum()))", "$t=graph"),
    ("$t = <graph> * 1\n$t.retain_grad()", "$t=graph"),
    (
        "$m = <layer>\n$h = $m.register_forward_hook(lambda m, i, o: o * <number>)\n"
        "try:\n    $t = $m(<grid>)\nfinally:\n    $h.remove()",
        "$t=graph",
    ),
    ("<log>.append(<other>)", ""),
    ("<log>.append(<float>)", ""),
    ("<log>.extend([<number>, <real>])", ""),
]

HANDLERS = [
    "try:\n    $n = <attempt>\nexcept <error>:\n    $n = <float>",
    "try:\n    <block>\n    $n = <attempt>\nexcept Exception:\n    $n = 0.0\n    <block>",
    "try:\n    $n = <attempt>\nexcept <error>:\n    $n = -1\nelse:\n    <block>",
    "$n = 0.5\nwith contextlib.suppress(<error>):\n    $n = <attempt>",
    "try:\n    $n = <attempt>\nexcept <error> as error:\n    raise LookupError from error",
]

# Variables cross their jumps and handlers, so they test the edges of parts.
FLOWS = [
    (
        "$t = <real>\nfor $i in range(3):\n    $v = <real $t=real $i=count>\n"
        "    if <flag $i=count>:\n        <break|continue>\n"
        "    $t = $v.tanh()\n    <block $i=count>\nelse:\n    print('done', $i)",
        "$t=real $v=real $i=count",
    ),
    (
        "$t, $i = <grid>, 0\nwhile $i < 3 and $t.sum() > <number>:\n    $i += 1\n"
        "    $t = $t - <0.5|1>\n    print($i, $t.tolist())\n    <block $i=count $t=grid>",
        "$t=grid $i=count",
    ),
    (
        "$t = <graph>\nfor $i in range(<2|3>):\n    $v = $t\n    $t = <layer>($t).tanh() + $v\n"
        "    if <flag $i=count>:\n        break",
        "$t=graph $v=graph",
    ),
    (
        "$n = $v = 0\nfor $i in range(3):\n    try:\n        $v = <count $i=count>\n"
        "        $n = <attempt>\n        $v += 1\n    except <error> as error:\n"
        "        print(type(error).__name__, $v)\n        <continue|break|pass>\n"
        "    finally:\n        <log>.append($v)\n    <block $v=count>",
        "$n=float $v=count",
    ),
    (
        "$t = $n = None\ntry:\n    $t = <grid>\n    <block $t=grid>\n    $n = <attempt>\n"
        "    $t = $t + 1\nexcept Exception:\n    print('failed', $t is None)",
        "$t=other $n=other",
    ),
    (
        "$n = 0\nwith contextlib.suppress(<error>), torch.no_grad():\n    $n = <count>\n"
        "    print($n)\n    $n = <attempt>\n    <block>",
        "$n=float",
    ),
    (
        "def $items(v):\n    for i in range(3):\n        v = <grid v=grid i=count>\n"
        "        if <flag i=count>:\n            <return|continue>\n        yield v\n"
        "$a = [*$items(<grid>)]",
        "$a=other",
    ),
    (
        "def $search(v):\n    for i in range(3):\n        v = v - 0.5\n"
        "        if v.sum() < <number>:\n            return v\n        print(i)\n    return -v\n"
        "$t = $search(<grid>)",
        "$t=grid",
    ),
    (
        "if <flag>:\n    $v = <real>\ntry:\n    $t = $v * 2\nexcept NameError:\n    $t = x",
        "$t=other",
    ),
]

TRAINING_LOOPS = [
    "$n = 0\nfor $i in range(3):\n    <update>\n    $n += <float>\n    print($i, <count>)",
    "$n = 0\nfor $i in range(3):\n    if <flag $i=count>:\n        <continue|break>\n"
    "    <update>\n    $n += <float>",
    "$n = 0\nwhile True:\n    <update>\n    $n += 1\n    if $n > 2 or <flag>:\n        break",
]

# Backward passes that keep the graph, so that later statements may use it again.
BACKWARDS = [
    ("<loss>.backward(retain_graph=True)", ""),
    ("<graph>.backward(<real>, retain_graph=True)", ""),
    (
        "$t = <graph>\n$g, = torch.autograd.grad(<layer>($t).tanh().sum(), $t, retain_graph=True)",
        "$t=graph $g=real",
    ),
    (
        "$t = <grid>.detach().requires_grad_()\n"
        "$g, = torch.autograd.grad(<layer>($t).tanh().sum(), $t, create_graph=True)",
        "$g=graph",
    ),
    (
        "$t = <graph> * 1\n$t.retain_grad()\n$t.tanh().sum().backward(retain_graph=True)\n"
        "$g = $t.grad",
        "$g=real",
    ),
]

# These free the graph, or write to what it has saved.
UPDATES = [
    "<loss>.backward()",
    "optimizer.zero_grad(<True|False>)\n<loss>.backward()\noptimizer.step()",
    "<loss>.backward()\noptimizer.step()\noptimizer.zero_grad()",
    "<loss>.backward()\nif <flag>:\n    optimizer.step()\n    optimizer.zero_grad()",
    "optimizer.zero_grad()\n<loss>.backward()\n"
    "nn.utils.clip_grad_<norm|value>_(parameters, 0.5)\noptimizer.step()",
    "optimizer.param_groups[0]['lr'] = 0.05 / (1 + abs(<count>))\n"
    "optimizer.zero_grad()\n<loss>.backward()\noptimizer.step()",
    "<loss>.backward()\nparameters[0].data = parameters[0].data * 0.75",
    "<loss>.backward()\nwith torch.no_grad():\n    for $p in parameters:\n"
    "        if $p.grad is not None:\n"
    "            $p.sub_($p.grad, alpha=0.05)\n            $p.grad = None",
]
