"""Put the patch on a pipeline or a transformer, and tell its requests apart."""

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from ...session.session import Session
from ...session.verdict import OnReport, Subject, announce
from .families import family_of
from .interception import around, catch_attention, intercept, release, subclass
from .model import Model
from .request import Request

if TYPE_CHECKING:
    from typing import Self

_PATCH = "_attention_pilot"
_log = logging.getLogger("attention_pilot")


def patch_diffusers(
    transformer: Any,
    backend: str = "auto",
    quality: str = "balanced",
    *,
    on_report: OnReport | None = None,
    **options: Any,
) -> "Handle":
    """Run this pipeline's self-attention through a `Session` for each request.

    Args:
        transformer: A pipeline; or one of its transformers, or xDiT's wrapper of one.
        on_report: Called with each request's report when that has ended, in whatever way.
        backend, quality, options: As for `Session`. A pipeline's requests have their own `steps`.
    """
    if on_report is not None and not callable(on_report):
        raise ValueError(f"on_report must be a function of the report, not {on_report!r:.60}.")
    if not _transformers(transformer):
        raise ValueError(
            "patch_diffusers takes a transformer, or a pipeline that has loaded one, "
            f"not {type(transformer).__name__}."
        )
    return Handle(transformer, {"backend": backend, "quality": quality, **options}, on_report)


def _transformers(target: Any) -> list[Module]:
    """Without the wrapper of `torch.compile`."""
    parts = (
        {"transformer": target} if isinstance(target, Module) else getattr(target, "__dict__", {})
    )
    bare = {name: getattr(x, "_orig_mod", x) for name, x in parts.items() if isinstance(x, Module)}
    found = (
        x for name, x in bare.items() if "transformer" in name or name == "unet" or family_of(x)
    )
    return list(dict.fromkeys(found)) if callable(target) else []


@dataclass
class _Patch:
    """Kept on the transformer, so that it is freed with that."""

    handle: "Handle"
    model: Model

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None  # a copy of the transformer is not patched


class _Thread(threading.local):
    #: The pipeline and the transformer whose call this thread is in.
    pipeline: Any = None
    transformer: Module | None = None
    report: dict[str, Any] | None = None


class Handle:
    """Takes the patch off on `remove()`, or at the end of a `with` block."""

    def __init__(self, target: Any, options: dict[str, Any], on_report: OnReport | None) -> None:
        self._options, self._on_report = options, on_report
        self._lock, self._thread, self._is_removed = threading.Lock(), _Thread(), False
        self._patched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._requests: dict[threading.Thread, Request] = {}
        models = {each: Model(each) for each in _transformers(target)}
        if any(vars(each).get(_PATCH) for each in models):
            raise ValueError("This transformer is patched already. Call remove() on its handle.")
        self._layers = max(max(each.layers, default=0) + 1 for each in models.values())
        self._report = self._empty_report([x.warning for x in models.values() if x.warning])
        for transformer, model in models.items():
            self._patch(transformer, model)
        if not isinstance(target, Module):
            intercept(
                target, lambda base: subclass(base, __call__=around(base.__call__, self._call))
            )
            self._patched.add(target)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.remove(finished=kind is None)

    @property
    def report(self) -> dict[str, Any]:
        """Of this thread's latest request, or if it has made none, of the latest that has ended.
        Under parallelism it is this rank's."""
        request = self._requests.get(threading.current_thread())
        return request.report if request else self._thread.report or self._report

    def remove(self, finished: bool = True) -> None:
        """Requests that are under way go on without the patch, once their pass has ended."""
        with self._lock:
            self._is_removed = True
        for thread in list(self._requests):
            self._end(thread, finished)
        while self._patched:
            release(each := self._patched.pop())
            if patch := vars(each).pop(_PATCH, None):
                for module in patch.model.modules:
                    release(module)

    def _empty_report(self, warnings: list[str]) -> dict[str, Any]:
        """This also refuses bad settings."""
        options: dict[str, Any] = {"layers": self._layers, "steps": 1} | self._options
        session = Session(**options)
        session.close(False, warnings)
        return session.report

    def _patch(self, transformer: Module, model: Model) -> None:
        vars(transformer)[_PATCH] = _Patch(self, model)
        intercept(transformer, _passing)
        for index, module in enumerate(model.modules):
            catch_attention(module, index)
        self._patched.add(transformer)

    @contextlib.contextmanager
    def _call(self, pipeline: Any, args: Any, kwargs: Any) -> Iterator[None]:
        """A call of the pipeline, or of a copy that a server has made for one request."""
        if self._is_removed or self._thread.pipeline is not None:
            yield
            return
        with self._lock:
            for each in () if self._is_removed else _transformers(pipeline):
                if not vars(each).get(_PATCH):  # it has been loaded or swapped in since
                    self._patch(each, Model(each))
        thread, finished = threading.current_thread(), False
        self._end(thread, True)
        self._thread.pipeline, earlier = pipeline, self._thread.report
        try:
            yield
            finished = not getattr(pipeline, "_interrupt", False)
        finally:
            self._thread.pipeline = None
            self._end(thread, finished)
            if self._thread.report is earlier and not self._is_removed:  # it made no pass
                self._tell(self._empty_report([]), None)

    @contextlib.contextmanager
    def _pass(self, transformer: Module, model: Model, args: Any, kwargs: Any) -> Iterator[None]:
        outer, pipeline = self._thread.transformer, self._thread.pipeline
        if outer is transformer:
            yield
            return
        inputs, scheduler = model.inputs(args, kwargs), getattr(pipeline, "scheduler", None)
        timestep = model.timestep(inputs)
        self._thread.transformer = transformer
        try:
            with contextlib.ExitStack() as stack:
                if request := self._request(model, timestep, scheduler):
                    stack.enter_context(
                        request.forward_pass(model, transformer, inputs, timestep, scheduler)
                    )
                yield
        except BaseException:
            if pipeline is None:  # otherwise its own call ends the request
                self._end(threading.current_thread(), False)
            raise
        finally:
            self._thread.transformer = outer

    def _request(self, model: Model, timestep: float | None, scheduler: Any) -> Request | None:
        thread = threading.current_thread()
        for each, request in list(self._requests.items()):
            if request.has_ended(timestep, scheduler) if each is thread else not each.is_alive():
                self._end(each, True)
        with self._lock:
            if thread not in self._requests and not self._is_removed:
                self._requests[thread] = Request(self._options, model, timestep, scheduler)
            return self._requests.get(thread)

    def _end(self, thread: threading.Thread, finished: bool) -> None:
        if request := self._requests.pop(thread, None):
            request.close(finished)
            self._tell(request.report, request.model_name)

    def _tell(self, report: dict[str, Any], model: str | None) -> None:
        def keep(report: dict[str, Any]) -> None:
            self._report = self._thread.report = report
            if self._on_report is not None:
                self._on_report(report)

        try:
            announce(report, Subject(model=model), keep)
        except Exception:  # a finished render is worth more than its report
            _log.exception("Attention Pilot could not pass on the report of a request.")


@functools.cache
def _passing(base: Any) -> type:
    """A compiled model enters by one of these two methods, and never by the other."""

    def context(transformer: Module, args: Any, kwargs: Any) -> Any:
        if patch := vars(transformer).get(_PATCH):
            return patch.handle._pass(transformer, patch.model, args, kwargs)
        return contextlib.nullcontext()

    def reset(transformer: Module, *args: Any, **kwargs: Any) -> None:
        """Every pipeline calls this when a request ends, also one that is not patched itself."""
        if hasattr(base, "_reset_stateful_cache"):
            base._reset_stateful_cache(transformer, *args, **kwargs)
        if (patch := vars(transformer).get(_PATCH)) and patch.handle._thread.pipeline is None:
            patch.handle._end(threading.current_thread(), True)

    entries = {name: around(getattr(base, name), context) for name in ("__call__", "_call_impl")}
    return subclass(base, _reset_stateful_cache=reset, **entries)
