"""Declaring an op, and what happens when one is called."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ParamSpec, overload

import torch

from trtllm_kimi.ops.runtime import memo
from trtllm_kimi.ops.runtime.cuda import Launcher
from trtllm_kimi.ops.runtime.kernels import Cuda, OpKernel, choose_kernel
from trtllm_kimi.ops.runtime.schema import Schema
from trtllm_kimi.ops.runtime.scope import current_scope
from trtllm_kimi.ops.runtime.tiers import recorders

P = ParamSpec("P")
Predicate = Callable[[Any], object]

_counts: dict[str, dict[str, int]] = {}


@overload
def op(
    *kernels: OpKernel, writes: Sequence[str], returns: str, empty: Predicate | None = None
) -> Callable[[Callable[P, Any]], Callable[P, torch.Tensor]]: ...
@overload
def op(
    *kernels: OpKernel, writes: Sequence[str], empty: Predicate | None = None
) -> Callable[[Callable[P, Any]], Callable[P, None]]: ...
def op(
    *kernels: OpKernel,
    writes: Sequence[str],
    returns: str | None = None,
    empty: Predicate | None = None,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Make an op of a function that checks its arguments and returns them as a named tuple.

    The function may allocate the result, and must do no other work on the device: a call that
    repeats an earlier one may skip it (see `memo`). Under `torch.compile` it is traced, and the
    rest is one node, `trtllm_kimi::<its name>`. Eager calls bypass that node, which would cost
    more host time than the launch itself.

    Args:
        kernels: Fastest first, ending with the reference. Each is given the tuple, the "call".
        writes: The call's tensors that kernels write, as paths such as "records.steps".
        returns: The path of the tensor that the op returns.
        empty: Tells the calls for which no kernel need run.
    """

    def declare(check: Callable[P, Any]) -> Callable[P, Any]:
        name, signature = check.__name__, inspect.signature(check)
        schema = Schema(signature.return_annotation, writes)
        table = _Table(name, kernels, attrgetter(schema.first_tensor), empty)
        eager, compiled = _Entry(table, check, returns), _Entry(table, schema.rebuild, None)
        node = torch.library.custom_op(
            f"trtllm_kimi::{name}",
            lambda *leaves: compiled.call(leaves, {}),
            mutates_args=schema.written,
            schema=schema.text,
        )
        paths, result_path = schema.paths, returns and tuple(returns.split("."))

        @functools.wraps(check)
        def function(*args: P.args, **kwargs: P.kwargs) -> Any:
            if not torch.compiler.is_compiling():
                return eager.call(args, kwargs)
            call = check(*args, **kwargs)
            node(*[_leaf(call, path, is_tensor) for path, is_tensor in paths])
            return _leaf(call, result_path, True) if result_path else None

        public = signature.replace(return_annotation=returns and torch.Tensor)
        function.__signature__ = public  # type: ignore[attr-defined]
        return function

    return declare


def call_counts() -> dict[str, dict[str, int]]:
    """Return how many calls each kernel of each op has taken. A graph's replay is no call."""
    taken = {op: {name: n for name, n in counts.items() if n} for op, counts in _counts.items()}
    return {op: counts for op, counts in taken.items() if counts}


class _Table:
    """An op's kernels, and the calls that each took."""

    def __init__(
        self,
        name: str,
        kernels: Sequence[OpKernel],
        first_tensor: Callable[[Any], torch.Tensor],
        empty: Predicate | None,
    ) -> None:
        self._name, self._kernels, self._first_tensor = name, kernels, first_tensor
        self._empty = empty
        self._counts = _counts[name] = {kernel.name: 0 for kernel in kernels}

    def run(self, call: Any, remember: Callable[[Cuda], object]) -> None:
        """Run a checked call. Described launches go to `remember`, which makes them."""
        if self._empty is not None and self._empty(call):
            return
        device = self._first_tensor(call).device
        kernel = choose_kernel(self._name, self._kernels, call, device)
        self.count(kernel.name)
        if isinstance(kernel, Cuda):
            remember(kernel)
        else:
            _run_plainly(kernel, call, device)

    def count(self, kernel: str) -> None:
        self._counts[kernel] += 1
        for recorder in recorders:
            recorder.setdefault(self._name, set()).add(kernel)


class _Entry:
    """A way into an op: by its public arguments, or by those of its `torch.library` node."""

    def __init__(self, table: _Table, check: Callable[..., Any], returns: str | None) -> None:
        self._table, self._check = table, check
        self._result_of = attrgetter(returns) if returns else lambda call: None
        self._out = returns.rpartition(".")[2] if returns else ""
        parameters = inspect.signature(check).parameters.values()
        self._names = [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL]
        self._scalars = {each.name for each in parameters if "Tensor" not in str(each.annotation)}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        memos = current_scope().memos
        known: memo.Memo | None = memos.get(self)
        if known is not None and (found := known.find(args, kwargs)) is not None:
            (kernel, launcher, allocate), addresses = found
            self._table.count(kernel)
            if allocate is None:
                launcher(addresses)
                return kwargs.get(self._out)
            result = allocate()
            launcher((*addresses, result.data_ptr()))
            return result

        call = self._check(*args, **kwargs)
        result = self._result_of(call)
        self._table.run(call, lambda kernel: self._launch(kernel, call, result, args, kwargs))
        return result

    def _launch(
        self,
        kernel: Cuda,
        call: Any,
        result: torch.Tensor | None,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        launches, described = kernel.launches(call), memo.describe(args, kwargs)
        named = [*zip(self._names, args, strict=False), *kwargs.items()]
        # A tensor given for a scalar was read by the checks, and may hold another value next time.
        if described is None or any(torch.is_tensor(x) and n in self._scalars for n, x in named):
            return Launcher.once(launches)
        key, tensors = described
        sources, allocate = tensors, None
        if result is not None and result is not kwargs.get(self._out):
            if any(result is tensor for tensor in tensors):
                return Launcher.once(launches)
            sources = [*tensors, result]
            allocate = functools.partial(
                torch.empty_strided,
                tuple(result.shape),
                result.stride(),
                dtype=result.dtype,
                device=result.device,
            )
        launcher = Launcher(launches, sources)
        launcher(tuple(tensor.data_ptr() for tensor in sources))
        if launcher.is_reusable:
            known = current_scope().memos.setdefault(self, memo.Memo())
            known.add(key, tensors, (kernel.name, launcher, allocate))


def _leaf(value: Any, path: tuple[str, ...], is_tensor: bool) -> Any:
    """Follow a path into a call. What may be a tensor or a scalar has a leaf for each."""
    for name in path:
        value = None if value is None else getattr(value, name)
    if isinstance(value, tuple | list):
        return list(value)
    return value if isinstance(value, torch.Tensor) == is_tensor else None


def _run_plainly(kernel: OpKernel, call: Any, device: torch.device) -> None:
    """Run a kernel with the call's GPU current, and with gradients and autocast off.

    Triton launches on the current device, wherever its arguments are. A reference that recorded
    gradients would tie the pools into the caller's graph, and autocast would round its products.
    """
    if device.type == "cuda" and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return _run_plainly(kernel, call, device)
    if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return _run_plainly(kernel, call, device)
    # `torch.no_grad()` would cost ten times as much.
    enabled = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(False)
        kernel.run(call)
    finally:
        torch._C._set_grad_enabled(enabled)
