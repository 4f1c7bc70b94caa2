"""Makes a chat template quicker to run. None of this changes what a template writes, or what it may do."""

from collections.abc import Callable
from functools import partial

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import LoopContext

# The attributes that the sandbox allows on every value of a type. `format` needs the sandbox's own wrapper.
ALWAYS_SAFE = {
    str: frozenset(name for name in dir(str) if not name.startswith(("_", "format"))),
    dict: frozenset({"get", "items", "keys", "values"}),
    LoopContext: frozenset({"first", "last", "index", "index0", "length", "previtem", "nextitem"}),
}
DICT_ATTRIBUTES = frozenset(dir(dict))


def break_when_done(loop: nodes.For) -> None:
    """Add a `break` to a loop that does nothing more once a flag has changed.

    Not every Jinja has `break`, so templates write `for ... if not ns.found ...` and run on to the end. A
    search from each message then takes quadratic time.
    """
    if loop.test or loop.else_ or len(loop.body) != 1 or not isinstance(guard := loop.body[0], nodes.If):
        return
    flag = guard.test.node if isinstance(guard.test, nodes.Not) else guard.test
    if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
        return
    targets = [name for name in (loop.target, *loop.target.find_all(nodes.Name)) if type(name) is nodes.Name]
    if flag.node.name in ("loop", *(target.name for target in targets)):
        return
    # An empty branch changes nothing, so every later round would take it too.
    if not guard.body:
        guard.body = [nodes.Break(lineno=guard.lineno)]
    elif not (guard.elif_ or guard.else_):
        guard.else_ = [nodes.Break(lineno=guard.lineno)]


class InliningGenerator(CodeGenerator):
    """Compiles `message.role`, `message['role']` and `text.strip()` to plain Python where that is safe."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        key = None if node.attr in DICT_ATTRIBUTES else node.attr
        self._look_up(node.node, key, frame, partial(super().visit_Getattr, node, frame))

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        self._look_up(node.node, key, frame, partial(super().visit_Getitem, node, frame))

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method = node.node
        if (
            not (isinstance(method, nodes.Getattr) and isinstance(method.node, nodes.Name))
            or forward_caller
            or node.kwargs
            or node.dyn_args
            or node.dyn_kwargs
            or not all(isinstance(argument, nodes.Const) for argument in node.args)
            or not (kinds := [kind for kind in (str, dict) if method.attr in ALWAYS_SAFE[kind]])
        ):
            return super().visit_Call(node, frame, forward_caller=forward_caller)
        variable = frame.symbols.ref(method.node.name)
        self.write(f"({variable}.{method.attr}(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(f") if type({variable}) is {kinds[0].__name__} else ")
        super().visit_Call(node, frame)
        self.write(")")

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name != "string" or node.args or node.kwargs or node.dyn_args or node.dyn_kwargs:
            return super().visit_Test(node, frame)
        self.write("isinstance(")
        self.visit(node.node, frame)
        self.write(", str)")

    def _look_up(self, owner: nodes.Expr, key: object, frame: Frame, otherwise: Callable[[], None]) -> None:
        if not (isinstance(owner, nodes.Name) and type(key) is str):
            return otherwise()
        variable = frame.symbols.ref(owner.name)
        self.write(f"({variable}[{key!r}] if type({variable}) is dict and {key!r} in {variable} else ")
        otherwise()
        self.write(")")
