"""Numba's compiler, without the work that our kernels do not need.

By default, every helper is optimised and turned into machine code that nothing calls, once for each
constant that it is given, and `min`, `max` and `int` are compiled as helpers too.
"""

import builtins
import copy
import functools
import inspect
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from numba import types
from numba.core import ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.errors import NumbaError
from numba.core.typed_passes import NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes, IRProcessing
from numba.extending import intrinsic

from segloader._core.process import collector_paused


def _extreme(beats: Callable[[Any, Any], bool]) -> Any:
    @intrinsic
    def extreme(typing: Any, a: Any, b: Any) -> Any:
        kind = typing.unify_types(a, b)

        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            compare = context.get_function(beats, types.boolean(kind, kind))
            return builder.select(compare(builder, args[::-1]), args[1], args[0])

        return kind(kind, kind), lower

    return extreme


@intrinsic
def _integer(_: Any, a: Any) -> Any:
    kind = a if isinstance(a, types.Integer) else types.intp
    return kind(a), lambda context, builder, _, args: context.cast(builder, args[0], a, kind)


_BUILT_IN = {
    ("min", 2): _extreme(operator.lt),
    ("max", 2): _extreme(operator.gt),
    ("int", 1): _integer,
}


@register_pass(mutates_CFG=False, analysis_only=False)
class _DirectBuiltIns(FunctionPass):
    _name = "segloader_direct_built_ins"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for call in block.find_exprs("call"):
                for function in state.func_ir._definitions[call.func.name]:
                    is_global = isinstance(function, ir.Global)
                    if is_global and function.value is getattr(builtins, function.name, None):
                        key = function.name, len(call.args)
                        function.value = _BUILT_IN.get(key, function.value)
        return True


def _remembering(typing: Any) -> Any:
    """A typing context that works out each call once, and keeps constants out of helpers' types."""

    @functools.cache
    def signature(function: Any, args: tuple[Any, ...]) -> Any:
        plain = tuple(map(types.unliteral, args))
        if isinstance(function, types.Dispatcher) and plain != args:
            try:
                return signature(function, plain)  # LLVM finds the constants after inlining
            except Exception:  # it needs one while it is typed
                pass
        return typing.resolve_function_type(function, args, {})

    def resolve(function: Any, args: Any, keywords: Any) -> Any:
        if keywords or isinstance(function, str):  # such as "static_getitem", with a slice
            return typing.resolve_function_type(function, args, keywords)
        return signature(function, tuple(args))

    own = copy.copy(typing)
    own.resolve_function_type = resolve
    return own


class _HelperLibrary(JITCodeLibrary):
    """Its code is only linked into its callers, and optimised there."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(Compiler):
    library: type = JITCodeLibrary

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arguments = arguments

    @collector_paused()
    def compile_extra(self, function: Any) -> Any:
        state = self.state
        try:
            state.library = self.library(state.targetctx.codegen(), function.__qualname__)
            state.library.enable_object_caching()
            state.typingctx = _remembering(state.typingctx)
            return super().compile_extra(function)
        except NumbaError:
            raise
        except Exception:  # another numba has other private names
            return Compiler(*self._arguments).compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        (passes,) = super().define_pipelines()
        unneeded: set[type] = {NopythonRewrites}  # it fuses expressions of whole arrays
        if not any(map(inspect.iscode, self.state.func_id.code.co_consts)):
            unneeded.add(InlineClosureLikes)
        passes.passes = [entry for entry in passes.passes if entry[0] not in unneeded]
        passes.add_pass_after(_DirectBuiltIns, IRProcessing)
        passes.finalize()
        return [passes]


class HelperCompiler(KernelCompiler):
    library = _HelperLibrary
