"""Put the attention override on a clone of a model."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, replace
from functools import partial, wraps
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from ..core.choices import Quality
from ..core.device import describe
from ..report.records import Fallback, Outcome
from ..session.session import Session
from ..session.settings import Place, Settings
from ..session.verdict import OnReport, Subject, announce
from .blocks import Blocks
from .earlier import Attention, Earlier, is_passing_through
from .hook import SLOT, read_call
from .layouts import Layouts
from .memory import free_memory
from .method import Method
from .neighbours import code_behind, who_took_the_calls
from .original import Original, Originals, comfyuis, hooked_function, is_foreign, sdpa_replacement
from .page.jobs import node_name
from .steps import Steps
from .wrappers import METHOD_KEY, NODE_KEY, remove_wrappers, set_wrapper, without_wrappers

FULLGRAPH = (
    "Attention Pilot cannot run in a model that is compiled with fullgraph. Turn fullgraph off in "
    "the compile node."
)
_log = logging.getLogger("attention_pilot")


@dataclass(frozen=True)
class _Owner:
    """The node that has made a patch."""

    settings: Settings
    method_title: str | None
    node: str | None
    on_report: OnReport | None


class Override:
    """ComfyUI copies option dicts at every step, so the session of a run lives here."""

    def __init__(
        self, model: Any, owner: _Owner, method: Method | None, earlier: Earlier | None
    ) -> None:
        """Puts its wrappers on the `ModelPatcher`, in place of those of an earlier such node."""
        self.settings, self._owner = owner.settings, owner
        self._replaced: list[_Owner] = []
        for wrapper in model.get_wrappers("outer_sample", NODE_KEY):
            self._replaced = [*wrapper.__self__._replaced, wrapper.__self__._owner]
        self._blocks, self.originals = Blocks(model), Originals(model, earlier)
        self._method = method and method.under(owner.settings).install(model, self._blocks)
        self.layouts = Layouts()
        self.layouts.install(model)
        set_wrapper(model, "outer_sample", NODE_KEY, self.around_sampling)
        set_wrapper(model, "calc_cond_batch", NODE_KEY, self.around_forward_pass)
        self._recompiled_in_vain = False
        self.last_report: dict[str, Any] | None = None
        self._open(model)

    def __call__(self, func: Attention, /, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_compiling() or self._blocks.is_needed):
            original = self.originals.find(func)
            if self._is_only_counted(original, args):
                return original.run(*args, **kwargs)
        return self._call(func, *args, **kwargs)

    def _is_only_counted(self, original: Original, args: Any) -> bool:
        """The shortest way, for a model that is bound by the CPU."""
        if self._blocks.is_needed or is_passing_through():
            return False
        if (kind := _kind_of(original, args)) not in self._passed_through:
            return False
        self._uncounted.append(kind)
        return True

    @torch.compiler.disable
    def _call(self, func: Attention, /, *args: Any, **kwargs: Any) -> Any:
        original = self.originals.find(func)
        out = self._attend(func, original, args, kwargs)
        return original.run(*args, **kwargs) if out is None else out

    @torch.compiler.disable
    def container_function(self, *args: Any, **kwargs: Any) -> Any:
        """q, k and v come in containers, which are their only owners. A repair needs all three,
        so they are released with the result. The original gets them whole, to free them sooner."""
        (func, consume), containers = hooked_function(), args[:3]
        original = self.originals.find(func, consume)
        plain = (*(each.peek() for each in containers), *args[3:])
        is_idle = self._is_only_counted(original, plain)
        out = None if is_idle else self._attend(func, original, plain, kwargs)
        del plain
        if out is None:
            return original.run_on_containers(*args, **kwargs)
        for each in containers:
            each.take()
        return out

    def _attend(
        self, func: Attention, original: Original, args: Any, kwargs: dict[str, Any]
    ) -> Tensor | None:
        """None leaves the call to the original."""
        self._was_reached, earlier = True, self.originals.earlier
        if is_passing_through():
            return None
        if is_foreign(func):
            self.stand_aside(
                f"Attention Pilot stood aside for {code_behind(func)}, which has put an attention "
                "function of its own into this model."
            )
            return None
        # An override that has put itself on top again has had its effect.
        if earlier is not None and earlier.override is not self._later:

            def passed_on(*args: Any, **kwargs: Any) -> Any:
                out = self.compute(comfyuis(func), args, kwargs)
                return func(*args, **kwargs) if out is None else out

            out = earlier.keep_effect(wraps(func)(passed_on), args, kwargs)
            if out is not None:
                return out
        return self.compute(original, args, kwargs)

    def compute(self, original: Original, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None leaves the call to the original."""
        self._was_reached = True
        session, policy = self.session, self.session.policy
        try:
            hooked = read_call(policy.quality, *args, **kwargs)
        except (ValueError, TypeError) as error:
            reason = f"cannot read the call ({str(error).rstrip('.')})"
            why = Fallback(policy.choice.value, reason, "", policy.choice)
            session.statistics.count(Outcome(original.title, fallbacks=(why,)))
            return None
        call, options = hooked.call, kwargs.get("transformer_options") or {}
        if policy.needs_layout(call):
            layout = self.layouts.find(call, options, policy.reaches_min_tokens(call))
            call = replace(call, layout=layout)
        is_long = policy.reaches_min_tokens(call)
        layer, heads, layer_key = self._blocks.locate(call, is_long, options)
        steps, is_dense = self._steps, self.layouts.is_always_dense
        branch, host = str(options.get("cond_or_uncond")), original.as_host(kwargs)
        place = Place(steps.current, steps.total, layer, heads, options, is_dense, branch)
        out = session.run(call, place, layer_key, host)
        if out is None and (count := session.passed_through(call, host)):
            self._passed_through[_kind_of(original, args)] = count
        else:
            self._has_own_calls = True
        return None if out is None else hooked.result(out)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Override":
        return self  # a copy would count calls that the wrappers never see

    def _open(self, model: Any, *run: Any) -> None:
        """Without a `run`, the session is for calls that some node makes outside a sampler."""
        self._steps = Steps(model.get_model_object("model_sampling").percent_to_sigma, *run)
        self._was_reached = self._has_warned = False
        self._later = self._sampled_model = None
        self._blocks.visits = self._blocks.bypassed = 0
        self._blocks.is_needed = True
        #: While no call has been for the session, later ones of these shapes are only counted.
        self._passed_through: dict[Hashable, Callable[[int], None]] = {}
        self._uncounted: list[Hashable] = []
        self._has_own_calls = False
        self.originals.forget_run()
        self.layouts.forget_run()
        self.session: Session = Session(
            **asdict(self.settings), steps=self._steps.total, layers=self._blocks.layers or None,
            pattern=self._method, sparse_steps=self._steps.window(self.settings),
            sampled_steps=self._steps.own,
            free_memory=partial(free_memory, model) if run else None,
        )  # fmt: skip

    def around_sampling(
        self, executor: Any, noise: Tensor, latent: Any, sampler: Any, sigmas: Tensor,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        # The sampler's model, not ours: a later node may have changed the noise schedule.
        model = executor.class_obj.model_patcher
        if self._method is not None and _is_one_graph(model.model_options):
            raise ValueError(f"{FULLGRAPH} Its {self._owner.method_title} would be left out.")
        self._open(model, sigmas, sampler, bool(noise.any()))
        self._sampled_model, finished = model, False
        if replacement := sdpa_replacement():
            self.session.statistics.note(
                f"PyTorch's scaled_dot_product_attention has been replaced by {replacement}, "
                "so ComfyUI's own function may not be exact."
            )
        try:
            result = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            finished = True
            return result
        except torch._dynamo.exc.Unsupported as error:  # from a node that compiles in its own way
            raise RuntimeError(f"{FULLGRAPH}\n\n{error}") from error
        finally:
            self._tell(finished)
            self._open(model)

    def around_forward_pass(
        self, executor: Any, model: Any, conds: Any, x: Tensor, sigma: Tensor,
        options: dict[str, Any], *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        top = options.get("transformer_options", {}).get(SLOT)
        self._later, is_compiled = None if top is self else top, "torch_compile_kwargs" in options
        if _is_one_graph(options):
            self.stand_aside(FULLGRAPH)
            return executor(model, conds, x, sigma, self._without_us(options), *args, **kwargs)
        if torch.is_grad_enabled() and top is self:
            # Checkpointing runs each block again after the pass, and must meet the same attention.
            self.session.statistics.note("Forward passes with gradients were left untouched.")
            self._was_reached = True
            return executor(model, conds, x, sigma, self._without_us(options), *args, **kwargs)
        # A model whose calls are all short is bound by the CPU, so its blocks are not followed.
        is_idle = self._passed_through and not (self._has_own_calls or is_compiled)
        goes_by_layer = self._method is not None or bool(self.session.policy.dense_layers)
        self._blocks.is_needed = goes_by_layer or not is_idle or top is not self
        with self.session.forward_pass(x.device):
            self._steps.begin_pass(sigma)
            outs = executor(model, conds, x, sigma, options, *args, **kwargs)
            uncounted, self._uncounted = self._uncounted, []
            for kind, calls in Counter(uncounted).items():
                self._passed_through[kind](calls)
            if self._blocks.bypassed and not is_compiled:
                self._warn_of_neighbours()
        if is_compiled:
            self._drop_stale_graphs()
        return outs

    def _without_us(self, options: dict[str, Any]) -> dict[str, Any]:
        inner = without_wrappers(options["transformer_options"], "apply_model")
        if inner.get(SLOT) is self:
            del inner[SLOT]
            if (earlier := self.originals.earlier) is not None:
                inner[SLOT] = earlier.override if _is_one_graph(options) else earlier
        return options | {"transformer_options": inner}

    def _drop_stale_graphs(self) -> None:
        """ComfyUI's compile node drops every guard on `transformer_options`. So a graph from a run
        without the node is reused in a run with it: with ComfyUI's own attention, and no hooks."""
        blocks = self._blocks
        is_stale = not self._was_reached or (blocks.layers > 0 and not blocks.visits)
        if is_stale and not self._recompiled_in_vain:
            _log.info("Attention Pilot: the model was compiled without it. Compiling it again.")
            torch.compiler.reset()
            blocks.visits = blocks.bypassed = 0
        self._recompiled_in_vain = is_stale  # some models never use the hook

    def stand_aside(self, reason: str) -> None:
        """Say why calls go past the node, once in a run."""
        if not self._has_warned:
            self._has_warned = True
            self.session.warn(reason)

    def _warn_of_neighbours(self) -> None:
        if self._has_warned or self._sampled_model is None:
            return
        model, blocks, earlier = self._sampled_model, self._blocks, self.originals.earlier
        keeper = earlier.title if earlier and earlier.has_an_effect else None
        if warning := who_took_the_calls(model, self._later, keeper, blocks, self._was_reached):
            self.stand_aside(warning)

    def _tell(self, finished: bool) -> None:
        try:
            session, earlier = self.session, self.originals.earlier
            if finished and self.last_report and not (self._was_reached or self._blocks.visits):
                return  # a cache has replayed the last run, whose report stands
            if finished:
                self._warn_of_neighbours()
            warnings, unprotected = [], self.layouts.warnings()
            if earlier and earlier.has_an_effect and not self._has_warned:
                warnings.append(
                    f"Attention Pilot stood aside for {earlier.title}, which keeps its effect. "
                    "This node computes only what that one passes on."
                )
            elif earlier and not self._has_warned and finished and session.report["choices"]:
                warnings.append(
                    f"An earlier node's attention override ({earlier.title}) gets only the calls "
                    "that fall back, or on which it is faster."
                )
            if finished and unprotected and session.report["sparse_steps"]:
                warnings += unprotected
            if self.layouts.why_exact and session.policy.quality is not Quality.EXACT:
                warnings.append(self.layouts.why_exact)
            subject = Subject(node_name(self._owner.node), _model_name(self._sampled_model))
            warnings += [_tell_replaced(each, subject) for each in self._replaced]
            session.close(finished, warnings)
            self.last_report = session.report | {"subject": asdict(subject)}
            announce(session.report, subject, self._owner.on_report)
        except Exception:  # a finished render is worth more than its report
            _log.exception("Attention Pilot could not report on the run.")


def _kind_of(original: Original, args: Any) -> Hashable:
    return (original.name, args[0].shape, args[1].shape) if len(args) > 1 else object()


def _is_one_graph(model_options: dict[str, Any]) -> bool:
    return bool(model_options.get("torch_compile_kwargs", {}).get("fullgraph"))


def _tell_replaced(earlier: _Owner, later: Subject) -> str:
    """Report to an earlier node that it did nothing. Returns the warning for the later one."""
    name = node_name(earlier.node)
    if earlier.on_report is not None:
        session = Session(earlier.settings.backend, earlier.settings.quality)
        session.close(
            warnings=[f"{later.node} comes later and replaces it. Remove one of the two."]
        )
        earlier.on_report(session.report | {"subject": asdict(replace(later, node=name))})
    method = f", and its {earlier.method_title}" if earlier.method_title else ""
    return f"This node replaces the earlier {name}{method}. Remove one of the two."


def _model_name(model: Any) -> str:
    """The file that a core loader read, which tells Wan 2.2's two models apart; or the family."""
    match getattr(model, "cached_patcher_init", None):
        case (_, (str(path), *_), *_):
            return PureWindowsPath(path).stem
    return type(getattr(model.model, "model_config", model.model)).__name__


def patch(
    model: Any,
    settings: Settings,
    method: Method | None = None,
    on_report: OnReport | None = None,
    node: str | None = None,
) -> Any:
    """A clone of the `ModelPatcher` that uses the override. The original is left as it is.

    `on_report` gets the report of each sampling run when that ends, in whatever way. `node` is
    the id by which the report names the node.
    """
    clone = model.clone()
    remove_wrappers(clone, METHOD_KEY)  # an earlier node's method goes with that node
    options = clone.model_options.setdefault("transformer_options", {})
    previous = options.get(SLOT)
    if isinstance(previous, Override):  # of two of these nodes in a row, the later one counts
        earlier = previous.originals.earlier
    else:
        earlier = None if previous is None else Earlier(previous)
    owner = _Owner(settings, method.title if method else None, node, on_report)
    override = options[SLOT] = Override(clone, owner, method, earlier)
    override.session.preload(describe(clone.load_device))
    return clone
