"""A kernel that others call is left as LLVM code, and becomes machine code only in its entry.

Numba would optimise and translate each function with all that it calls, and so the innermost ones
again at every level above them. That is half of the time that the first run takes.
"""

from typing import Any

from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# These serve closures and arithmetic on whole arrays, which kernels lack. They would take a tenth
# of the time to find that out.
_NEEDLESS_PASSES = untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites


class _OnlyForLinking(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def _optimize_final_module(self) -> None:
        """Keep the code for callers, and leave nothing to translate here.

        A version of Numba that no longer calls this would only compile more slowly.
        """
        functions = [each for each in self._final_module.functions if not each.is_declaration]
        for function in functions:
            if function.linkage.name == "external":
                function.linkage = "linkonce_odr"
        self._shared_module = self._final_module.clone()
        for function in functions:
            function.linkage = "available_externally"


class CalledOnly(Compiler):  # type: ignore[misc]
    """Numba's usual pipeline, for a function that only compiled code calls."""

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes[:] = [x for x in pipeline.passes if x[0] not in _NEEDLESS_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = _OnlyForLinking(codegen, function.__qualname__)
        return super().compile_extra(function)
