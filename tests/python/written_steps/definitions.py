"""Templates of what a script defines around its step, each with the ways to change it."""

import dataclasses
import textwrap


@dataclasses.dataclass
class Definition:
    """`changes` may run between calls. The step may take `argument` in place of reading it."""

    source: str
    use: str
    changes: tuple = ()
    write: str = ""
    argument: str = ""

    def __post_init__(self):
        self.source = textwrap.dedent(self.source).strip()


SWAP = "$a, $b = $b, $a"

# Each keeps a <value>. Where `write` is empty, `use` can be assigned to.
HOLDERS = [
    Definition("$g = [<value>]", "$g[0]"),
    Definition("$g = <value>\ndef $set(v):\n    global $g\n    $g = v", "$g", write="$set(<new>)"),
    Definition(
        """
        def $make(kept):
            def put(v):
                nonlocal kept
                kept = v
            return (lambda: kept), put
        $get, $put = $make(<value>)
        """,
        "$get()",
        write="$put(<new>)",
    ),
    Definition("class $C:\n    w = <value>", "$C.w"),
    Definition(
        "class $C:\n    w_a = <value>\n$key = 'a'",
        "getattr($C, 'w_' + $key)",
        write="setattr($C, 'w_' + $key, <new>)",
    ),
    Definition(
        "class $B:\n    w = <value>\nclass $C($B):\n    pass",
        "$C.w",
        ["$B.w = <value>", "del $C.w"],
    ),
    Definition(
        """
        class $B:
            w = <value>
        class $C($B):
            pass
        class $D:
            w = <value>
        $a = $C()
        """,
        "$a.w",
        ["$B.w = <value>", "$C.w = <value>", "$a.__class__ = $D", "vars($a).clear()"],
        argument="$a",
    ),
    Definition(
        "class $M(type):\n    w = <value>\nclass $C(metaclass=$M):\n    pass",
        "$C.w",
        ["$M.w = <value>"],
    ),
    Definition(
        """
        class $M(type):
            made = {}
            def __call__(cls):
                if cls not in cls.made:
                    cls.made[cls] = super().__call__()
                return cls.made[cls]
        class $C(metaclass=$M):
            pass
        $C().w = <value>
        """,
        "$C().w",
    ),
    Definition(
        "class $C:\n    __slots__ = ('w',)\n$a, $b = $C(), $C()\n$a.w, $b.w = <value>, <value>",
        "$a.w",
        [SWAP],
        argument="$a",
    ),
    Definition(
        """
        class $C:
            @property
            def w(self):
                return self.hidden
            @w.setter
            def w(self, v):
                self.hidden = v
        $a = $C()
        $a.w = <value>
        """,
        "$a.w",
        argument="$a",
    ),
    Definition(
        """
        class $C(dict):
            __setattr__ = dict.__setitem__
            def __getattr__(self, name):
                try:
                    return self[name]
                except KeyError:
                    raise AttributeError(name) from None
        $a = $C(w=<value>)
        """,
        "$a.w",
        argument="$a",
    ),
    Definition(
        """
        @dataclasses.dataclass(slots=<True|False>)
        class $C:
            w: object
        $a, $b = $C(<value>), $C(<value>)
        """,
        "$a.w",
        [SWAP, "$a = dataclasses.replace($a, w=<value>)", "$b = $a"],
        argument="$a",
    ),
    Definition(
        """
        class $E(enum.<Enum|IntEnum>):
            A, B = 1, 2
        $a, $b = $E
        $table = {$a: <value>, $b: <value>}
        """,
        "$table[$a]",
        [SWAP],
        argument="$a",
    ),
    Definition(
        "$a, $b = nn.Identity(), nn.Identity()\n$table = {id($a): <value>, id($b): <value>}",
        "$table[id($a)]",
        [SWAP],
        argument="$a",
    ),
    Definition("$a = nn.Module()\n$a.w = <value>", "$a.w", argument="$a"),
    Definition("$a = <dict|collections.OrderedDict>(w=<value>)", "$a['w']", argument="$a"),
    Definition("$a = $b = [<value>, <value>]", "$a[-1]", ["$b.reverse()", "$b.append(<value>)"]),
    Definition(
        "$a = types.SimpleNamespace()\n$default = <value>",
        "getattr($a, 'w', $default)",
        ["vars($a).clear()"],
        write="$a.w = <new>",
    ),
    Definition("def $f():\n    pass\n$f.w = <value>", "$f.w"),
    Definition("def $f(w=<value>):\n    return w", "$f()", write="$f.__defaults__ = (<new>,)"),
    Definition(
        "$a = types.ModuleType('$a')\n$a.w = <value>\npatch.setitem(sys.modules, '$a', $a)",
        "<$a|sys.modules['$a']|importlib.import_module('$a')>.w",
    ),
    Definition("$a = nn.Module()\n$a.w = <value>\n$ref = weakref.ref($a)", "$ref().w"),
    Definition(
        "$a = contextvars.ContextVar('a', default=<value>)", "$a.get()", write="$a.set(<new>)"
    ),
]

# A container around a <value>, and the way into it. A tuple's item cannot be assigned.
BOXES = [
    ("[None, <value>]", "[1]"),
    ("{'a': <value>}", "['a']"),
    ("types.SimpleNamespace(a=<value>)", ".a"),
    ("collections.defaultdict(int, a=<value>)", "['a']"),
    ("(0, [<value>])", "[1][0]"),
    ("collections.deque([<value>])", "[0]"),
]

# Each runs a <body> that reads `v`, and is given an <input>.
FUNCTIONS = [
    Definition("def $f(v):\n    <body>", "$f(<input>)"),
    Definition(
        "def $a(v):\n    <body>\ndef $b(v):\n    <body>",
        "$a(<input>)",
        [SWAP, "$a.__code__ = $b.__code__"],
        argument="$a",
    ),
    Definition(
        """
        class $B:
            def f(self, v):
                <body>
        class $C($B):
            def f(self, v):
                return super().f(v)
        def $g(self, v):
            <body>
        $a = $C()
        """,
        "$a.f(<input>)",
        ["$B.f = $g", "$a.f = types.MethodType($g, $a)"],
        argument="$a",
    ),
    Definition("class $C:\n    @staticmethod\n    def f(v):\n        <body>", "$C.f(<input>)"),
    Definition("class $C:\n    def __call__(self, v):\n        <body>\n$a = $C()", "$a(<input>)"),
    Definition("class $C:\n    def __getitem__(self, v):\n        <body>", "$C()[<input>]"),
    Definition("def $f(_, v):\n    <body>\n$p = functools.partial($f, 0)", "$p(<input>)"),
    Definition("def $f(v):\n    <body>", "next(map($f, [<input>]))"),
    Definition("def $f(v):\n    <body>\ndef $g(v):\n    yield $f(v)", "[*$g(<input>)][0]"),
    Definition(
        """
        def $count(f):
            @functools.wraps(f)
            def counted(*args):
                counted.calls += 1
                return f(*args)
            counted.calls = 0
            return counted
        @$count
        def $f(v):
            <body>
        """,
        "$f(<input>)",
    ),
    Definition(
        "def $f(v):\n    <body>\ndef $g(v):\n    <body>\npatch.setattr(F, '$f', $f, raising=False)",
        "F.$f(<input>)",
        ["F.$f = $g"],
    ),
]

# Each keeps what a <body> gave for the int `v`.
CACHES = [
    Definition(
        "@functools.<cache|lru_cache|lru_cache(1)>\ndef $f(v):\n    <body>",
        "$f(<key>)",
        ["$f.cache_clear()"],
    ),
    Definition(
        """
        class $C:
            @functools.lru_cache
            def f(self, v):
                v += self.shift
                <body>
        $a, $b = $C(), $C()
        $a.shift, $b.shift = 0, 1
        """,
        "$a.f(<key>)",
        [SWAP, SWAP, "$a.shift += 1; $C.f.cache_clear()"],
        argument="$a",
    ),
    Definition(
        """
        class $C:
            @<functools.cached_property|property>
            def w(self):
                v = self.v
                <body>
        $a, $b = $C(), $C()
        $a.v, $b.v = 1, 2
        """,
        "$a.w",
        [SWAP, "$a.v += 1; vars($a).pop('w', None)"],
        argument="$a",
    ),
    Definition(
        """
        def $f(v):
            <body>
        def $get(v, memo={}):
            if v not in memo:
                memo[v] = $f(v)
            return memo[v]
        """,
        "$get(<key>)",
        ["$get.__defaults__[0].clear()"],
    ),
    Definition(
        """
        def $f(v):
            <body>
        $memo = {}
        def $get(v):
            try:
                return $memo[v]
            except KeyError:
                return $memo.setdefault(v, $f(v))
        """,
        "$get(<key>)",
        ["$memo.clear()"],
    ),
]

# Modules from four features to four.
LAYERS = [
    "$m = nn.Linear(4, 4)",
    "$m = nn.Linear(4, 4, bias=False)",
    "$m = nn.Sequential(nn.Linear(4, 4), nn.<Tanh()|Dropout(0.5)|Softplus()>)",
    "$m = nn.Sequential(nn.Unflatten(0, (2, 2)), nn.BatchNorm1d(2, eps=0.5), nn.Flatten(0))",
    "$m = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))",
    """
    class $C(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(<const real>)
            self.register_buffer('mean', torch.zeros(4))
        def forward(self, v):
            if self.training:
                self.mean<.lerp_(v.detach(), 0.25)| = v.detach() * 0.5>
            return (v - self.mean.clone()) * self.weight * <number>
    $m = $C()
    """,
]
LAYER_CHANGES = [
    "$m.train(not $m.training)",
    "$m.train(not $m.training)",
    "next($m.parameters()).requires_grad_(False)",
    "next($m.parameters()).data.mul_(0.5)",
    "next($m.parameters()).data = next($m.parameters()).data + 0.25",
    "$m.zero_grad(<True|False>)",
    "$m.load_state_dict({k: v * 0 + 1 for k, v in $m.state_dict().items()})",
]

# `use` registers the hook on the module <owner>.
HOOKS = [
    Definition(
        "def $f(m, i, o):\n    <block o=graph>\n    return o * <number>",
        "<owner>.register_forward_hook($f)",
    ),
    Definition(
        "$seen = {}\ndef $f(m, i, o):\n    $seen['o'] = o<.detach()|>",
        "<owner>.register_forward_hook($f)",
    ),
    Definition(
        "def $f(m, i):\n    return i[0] + <number>", "<owner>.register_forward_pre_hook($f)"
    ),
    Definition(
        "def $f(m, i, o):\n    <log>.append(o[0] * <number>)",
        "<owner>.register_full_backward_hook($f)",
    ),
    Definition(
        "def $f(g):\n    return g * <number>", "next(<owner>.parameters()).register_hook($f)"
    ),
    Definition(
        "def $f(p):\n    p.grad.mul_(0.5)\n    <block>",
        "next(<owner>.parameters()).register_post_accumulate_grad_hook($f)",
    ),
    Definition(
        "def $f(*_):\n    <log>.append(<number>)\n"
        "$node = torch.autograd.graph.get_gradient_edge(next(<owner>.parameters())).node",
        "$node.register_<hook|prehook>($f)",
    ),
]
OPTIMIZER_HOOK = Definition(
    "def $f(*_):\n    <block>", "optimizer.register_step_<pre|post>_hook($f)"
)

AUTOGRAD_FUNCTIONS = [
    Definition(
        """
        class $C(torch.autograd.Function):
            @staticmethod
            def forward(context, v):
                return v.<clone()|view_as(v)|tanh()>
            @staticmethod
            def backward(context, g):
                <pass|$C.last = g.sum()>
                return g * <number>
        $apply = $C.apply
        """,
        "<$apply|$C.apply>",
    ),
    Definition(
        """
        class $C(torch.autograd.Function):
            gain = 1.0
            @staticmethod
            def forward(context, v):
                context.save_for_backward(v)
                context.scale = <number>
                return v * context.scale
            @staticmethod
            def backward(context, g):
                v, = context.saved_tensors
                <block g=real>
                return g * v.tanh() * context.scale * $C.gain
        $apply = $C.apply
        """,
        "<$apply|$C.apply>",
        ["$C.gain = <const number>"],
    ),
]

# Epsilon is so large that a gradient of mere rounding errors moves nothing.
OPTIMIZERS = [
    "SGD(parameters, 0.05)",
    "SGD(parameters, 0.05, momentum=0.5, foreach=<True|False>)",
    "<Adam|AdamW|RMSprop|Adagrad>(parameters, 0.02, eps=1e-2)",
]
OPTIMIZER_CHANGES = [
    "optimizer.param_groups[0]['lr'] *= 0.5",
    "optimizer.param_groups[0]['weight_decay'] = 0.25",
    "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))",
    "optimizer.zero_grad(<True|False>)",
]

# Statements that a program cannot stand for. They leave a rounded number in `$n`.
OBSTACLES = [
    Definition("", "$n = <float>\nprint(<ints>)"),
    Definition("", "$n = <real>[<grid> > 1].sum().item()"),
    Definition("", "$n = 1 / (1 + abs(<real>.detach().numpy().sum().item()))"),
    Definition("$g = 0.5", "$n = eval('$g * 2')", ["$g += 1"]),
    Definition("$g = 0.5", "class $C:\n    w = $g\n$n = $C.w", ["$g += 1"]),
    Definition("", "$n = <random.random()|np.random.bytes(1)[0]|next(iter(random.random, None))>"),
    Definition("", "$n = len(format(<number>, '.2f'))"),
    Definition("$s = set()", "$s.add(<count>)\n$n = len($s)", ["$s.clear()"]),
    Definition("$q = collections.deque(maxlen=2)", "$q.append(<float>)\n$n = sum($q)"),
    Definition("$l = []", "$l.append(<float>)\n$n = $l[0] + len($l)", ["$l.clear()"]),
    Definition("$l = [lambda: 0]", "$n = $l[0]()\n$v = <float>\n$l[0] = lambda: $v"),
    Definition("$c = collections.Counter()", "$c.update(<ints>.tolist())\n$n = $c[1]"),
    Definition("$g = 0.5", "$n = globals()['$g'] = $g + <number>"),
    Definition("$i = itertools.count()", "$n = next($i)"),
    Definition("", "$n = <statistics.mean|np.median|math.fsum>([<number>, <number>])"),
    Definition("", "$n = json.loads(json.dumps(float(<float>)))"),
    Definition("$l = []", "$n = <number>\n$l.append(pickle.dumps($n))", ["pickle.loads($l[-1])"]),
    Definition("", "torch.manual_seed(<count>)\n$n = torch.rand(()).item()"),
]
