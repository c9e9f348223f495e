"""Expands the grammar into the statements of a step, and collects what they need defined."""

import dataclasses
import itertools
import re

from written_steps import definitions, syntax
from written_steps.definitions import Definition

HOLE = re.compile(r"<([^<>\n]*\|[^<>\n]*|[a-z][\w =]*)>")
STORED_TYPES = ["number", "number", "count", "float", "flag", "grid", "real", "ints", "other"]
VARIABLE_TYPES = ["number", "count", "float", "grid", "real", "graph", "graph"]


@dataclasses.dataclass
class Scope:
    """The variables in sight with their types, and how much deeper the grammar may nest."""

    variables: dict
    depth: int
    is_step: bool = False

    def inner(self, **variables):
        return Scope(self.variables | variables, self.depth - 1, self.is_step)

    def forget_graphs(self):
        self.variables = {
            name: "other" if kind == "graph" else kind for name, kind in self.variables.items()
        }


def parse_variables(words):
    return dict(word.split("=") for word in words)


class Writer:
    def __init__(self, random):
        self.random, self.choose = random, random.choice
        self.sources, self.changes, self.arguments = [], [], []
        self.places, self.layers, self.logs = [], [], []
        self.serial = itertools.count(1)
        # A step with few definitions is often compiled, so a fault in one of them can show.
        self.definitions_left = random.randint(1, 4)

    def chance(self, probability):
        return self.random.random() < probability

    def rename(self, *templates):
        """Gives each `$name` a number, which is the same in all the templates."""
        serial = next(self.serial)
        return [re.sub(r"\$(\w+)", rf"\g<1>{serial}", template) for template in templates]

    def fill(self, template, scope=None, **given):
        """Expands the holes of a template.

        `<a|b>` is one of the texts. `<grid>` is an expression of that type, and `<const grid>`
        a constant. `<grid i=count>` may also use the variable `i`. `<block>` is statements. Any
        other word is a key of `given` or of `syntax.WORDS`, or names a method.
        """
        scope = scope or Scope({}, 1)
        [template] = self.rename(template)

        def expand(match):
            text = self.expand(match[1], scope, given)
            line = template[: match.start()].rpartition("\n")[2]
            return text.replace("\n", "\n" + " " * (len(line) - len(line.lstrip())))

        return HOLE.sub(expand, template)

    def expand(self, hole, scope, given):
        if "|" in hole:
            return self.choose(hole.split("|"))
        word, *rest = hole.split()
        if word in given:
            return given[word]() if callable(given[word]) else given[word]
        if word == "const":
            return self.constant(*rest)
        if word in syntax.WORDS:
            return self.fill(self.choose(syntax.WORDS[word]), scope)
        if word in syntax.EXPRESSIONS:
            return f"({self.expression(word, scope.inner(**parse_variables(rest)))})"
        return getattr(self, word)(scope.inner(**parse_variables(rest)))

    def constant(self, kind):
        return f"({self.fill(self.choose(syntax.CONSTANTS[kind]))})"

    def expression(self, kind, scope):
        variables = [name for name, each in scope.variables.items() if each == kind]
        if scope.depth >= 0 and kind != "other" and self.chance(0.2):
            if self.definitions_left > 0:
                return self.choose([self.read, self.read, self.call])(kind, scope)
            if any(each == kind for each, _ in self.places):
                return self.read(kind, scope)
        if scope.depth > 0 and self.chance(0.7):
            return self.fill(self.choose(syntax.EXPRESSIONS[kind]), scope)
        if variables and self.chance(0.6 if kind in ("number", "count") else 0.95):
            return self.choose(variables + variables[-1:])
        has_data = "grid" in scope.variables.values()
        if kind != "graph" and (not has_data or self.chance(0.1)):
            return self.constant(kind)
        return self.fill(self.choose(syntax.LEAVES[kind]), scope)

    def define(self, definition, scope, **given):
        """Adds the definition to the script, and gives its templates `use` and `write`."""
        source, use, write, argument, *changes = self.rename(
            definition.source,
            definition.use,
            definition.write,
            definition.argument,
            *definition.changes,
        )
        self.sources.append(self.fill(source, **given))
        self.changes += [self.fill(change, **given) for change in changes]
        if argument and scope.is_step and self.chance(0.5):
            self.arguments.append(argument)
        return use, write

    def place(self, kind, scope):
        """Somewhere that keeps a value between calls: templates that read and write it."""
        known = [place for each, place in self.places if each == kind]
        if known and (self.definitions_left <= 0 or self.chance(0.4)):
            return self.choose(known)
        self.definitions_left -= 1
        value, path = f"<const {kind}>", ""
        while self.chance(0.25):
            box, step = self.choose(definitions.BOXES)
            value, path = box.replace("<value>", value), step + path
        holder = self.choose(definitions.HOLDERS)
        read, write = self.define(holder, scope, value=lambda: self.fill(value))
        write = write or f"{read} = <new>"
        self.changes.append(write.replace("<new>", value))
        if path:
            read, write = read + path, f"{read}{path} = <new>"
        self.changes.append(write.replace("<new>", f"<const {kind}>"))
        if kind in ("grid", "real", "ints"):
            self.changes.append(f"{read}.<add_(1)|data.mul_(2)|numpy().fill(1)>")
        self.places.append((kind, (read, write)))
        return read, write

    def read(self, kind, scope):
        if kind == "graph":
            return self.fill("<layer>(<grid>)", scope)
        return self.fill(self.place(kind, scope)[0], scope)

    def write(self, scope):
        is_new = self.definitions_left > 0 or not self.places
        kind = self.choose(STORED_TYPES) if is_new else self.choose(self.places)[0]
        read, write = self.place(kind, scope)
        if kind in ("grid", "real") and self.chance(0.5):
            method = self.choose([".add_", ".copy_", ".mul_(0.5).add_", "[:].sub_"])
            return self.fill(f"{read}{method}(<{kind}>)", scope)
        is_sum = kind not in ("flag", "other") and self.chance(0.5)
        new = f"{read} + <{kind}>" if is_sum else f"<{kind}>"
        return self.fill(write.replace("<new>", new), scope)

    def call(self, kind, scope):
        """A call of a new function, whose body comes from the grammar too."""
        self.definitions_left -= 1
        is_cached = kind != "graph" and self.chance(0.4)
        taken = "count" if is_cached else self.choose([kind, "grid", "number"])

        def body():
            inner = Scope({"v": taken}, 2)
            lines = [self.statement(inner)] if self.chance(0.3) else []
            result = f"<{kind}> + v" if is_cached and kind != "flag" else f"<{kind}>"
            return "\n".join([*lines, "return " + self.fill(result, inner)])

        forms = definitions.CACHES if is_cached else definitions.FUNCTIONS
        use, _ = self.define(self.choose(forms), scope, body=body)
        key = self.choose(["1", "2", "<count> % 2"])
        return self.fill(use.replace("<input>", f"<{taken}>").replace("<key>", key), scope)

    def layer(self, scope):
        if self.layers and (len(self.layers) > 2 or self.chance(0.5)):
            return self.choose(self.layers)
        changes = self.random.sample(definitions.LAYER_CHANGES, 2)
        layer = Definition(self.choose(definitions.LAYERS), "$m", changes, argument="$m")
        name, _ = self.define(layer, scope)
        if self.definitions_left > 0 and self.chance(0.3):
            self.hook(self.choose(definitions.HOOKS), owner=name)
        # It is listed last, so that its own hook cannot call it.
        self.layers.append(name)
        return name

    def hook(self, definition, **given):
        """Registers a hook from the start, or between two calls."""
        self.definitions_left -= 1
        use, _ = self.define(definition, Scope({}, 1), **given)
        register, remove = self.rename(f"$handle = {self.fill(use, **given)}", "$handle.remove()")
        if self.chance(0.6):
            self.sources.append(register)
            self.changes.append(remove)
        else:
            self.changes += [register, register]

    def function(self, scope):
        self.definitions_left -= 1
        return self.fill(self.define(self.choose(definitions.AUTOGRAD_FUNCTIONS), scope)[0])

    def log(self, scope):
        """A list that the step only appends to."""
        if not self.logs:
            log = Definition("$log = []", "$log", ["<$log.clear()|$log = []>"])
            log.argument = "$log" if self.chance(0.3) else ""
            self.logs.append(self.define(log, scope)[0])
        return self.logs[0]

    def block(self, scope):
        return self.statement(scope) if scope.depth > 0 else self.effect(scope)

    def effect(self, scope):
        if self.chance(0.6):
            return self.write(scope)
        return self.fill("<log>.append(<other>)", scope)

    def declare(self, template, variables, scope, **given):
        """Fills a statement, and then adds the variables that it leaves to the scope."""
        template, variables = self.rename(template, variables)
        text = self.fill(template, scope, **given)
        scope.variables |= parse_variables(variables.split())
        return text

    def assignment(self, scope):
        kind = self.choose(VARIABLE_TYPES)
        return self.declare(f"$v = <{kind}>", f"$v={kind}", scope)

    def handler(self, scope):
        error, attempt = self.choose(syntax.RISKS)
        template = self.choose(syntax.HANDLERS).replace("<attempt>", attempt)
        return self.declare(template, "$n=float", scope, error=error)

    def listed(self, scope):
        return self.declare(*self.choose(syntax.STATEMENTS), scope)

    def statement(self, scope):
        kinds = {self.assignment: 3, self.listed: 5, self.write: 2, self.handler: 1.5}
        return self.random.choices(list(kinds), kinds.values())[0](scope)

    def flow(self, scope):
        error, attempt = self.choose(syntax.RISKS)
        template, variables = self.choose(syntax.FLOWS)
        return self.declare(template.replace("<attempt>", attempt), variables, scope, error=error)

    def training_loop(self, scope):
        """Each iteration needs a graph of its own."""
        scope.forget_graphs()
        update = self.choose(syntax.UPDATES).replace("\n", "\n    ")
        template = self.choose(syntax.TRAINING_LOOPS).replace("<update>", update)
        return self.declare(template, "$n=float", scope)

    def backward(self, scope):
        return self.declare(*self.choose(syntax.BACKWARDS), scope)

    def update(self, scope):
        text = self.fill(self.choose(syntax.UPDATES), scope)
        scope.forget_graphs()
        return text

    def obstacle(self, scope):
        obstacle = self.choose(definitions.OBSTACLES)
        [name] = self.rename("$n")
        obstacle = dataclasses.replace(obstacle, use=obstacle.use.replace("$n", name))
        use, _ = self.define(obstacle, scope)
        return self.declare(use, f"{name}=float", scope)

    def optimizer(self):
        """Defines `parameters` and `optimizer`, over the layers that there are."""
        if not self.layers:
            self.layer(Scope({}, 1))
        self.sources += [
            f"parameters = [*nn.ModuleList([{', '.join(self.layers)}]).parameters()]",
            self.fill(f"optimizer = torch.optim.{self.choose(definitions.OPTIMIZERS)}"),
        ]
        self.changes += self.random.sample(definitions.OPTIMIZER_CHANGES, 2)
        if self.chance(0.2):
            self.hook(definitions.OPTIMIZER_HOOK)
