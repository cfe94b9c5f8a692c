"""Weighting a whole training step, whatever its loss.

torch's own cross-entropies are weighted where they are called. Whatever else reaches the logits
is found in the autograd graph before each backward pass, and is weighted there, row by row. Rows
that mix several labels have no one weight, so their logits are adjusted by −log β instead.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from ..tracing.internals import pop_if_innermost, push_mode
from ..tracing.isolation import eager
from ..tracing.loss_call import LossCall
from ..tracing.nested import Path, tensors
from ..tracing.score_form import ScoreForm, possible_forms
from ..tracing.tape import Meeting, Origins, Output, tensors_among
from ..tracing.wrapping import Around, Wrapped, submodules
from .compiling import compiled_forwards
from .gradients import (
    Node,
    first_fork,
    replace_gradient,
    scale_gradient,
    scale_own_gradients,
    upstream,
)
from .hand_written import adjusted_gradient, are_mixed, learnt_rescalings
from .loss_weighting import BY_HAND, EXEMPT, OTHER_TASK, WEIGHTED, LossWeighting, Seen, running
from .losses import adjustment, row_weights

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_MAKING_LOGITS = (functional.linear, functional.interpolate)  # as a step may, outside any module
WATCHED = {*_BACKWARD, *_MAKING_LOGITS}  # beside the losses
_OTHER_LABELS = (
    "The step has a loss over as many classes that is not on the batch's labels, as far as they "
    "were found. If that is the class loss, pass labels_fn=lambda batch: ..., which returns them. "
)


class KnownLogits(NamedTuple):
    """What validation has shown of the logits."""

    form: ScoreForm
    outlets: dict[str, ScoreForm]


class Logits(NamedTuple):
    """An output of this step that met the labels in a loss, and one label for each of its rows."""

    scores: Tensor
    form: ScoreForm
    labels: Tensor
    part: Path | None  # of the batch, where `labels` are that


class StepWeighting(LossWeighting):
    """`run` weights one step of `module`."""

    def __init__(
        self,
        module: nn.Module,
        weights: Tensor,
        adjust_logits: bool,
        expected: KnownLogits | None,
        compiler: Any = None,
    ) -> None:
        super().__init__(weights, adjust_logits)
        self._module, self._expected, self._parts = module, expected, []  # type: ignore[var-annotated]
        self._adjusted = dict(expected.outlets) if adjust_logits and expected else {}
        self._in_network, self._has_warned, self._compiler = False, False, compiler
        self.on_loss: Callable[[Tensor], None] | None = None
        self.given_labels: Callable[[], Tensor] | None = None  # by the user's `labels_fn`
        self.follow_module()

    def follow_module(self) -> None:
        """Take note of submodules that were added or replaced."""
        parts = submodules(self._module)
        if list(parts.values()) != self._parts:
            self._parts, self._compiled = (
                list(parts.values()),
                compiled_forwards(self._module, self._compiler),
            )
            networks = [(n, p) for n, p in parts.items() if next(p.parameters(), None) is not None]
            self._networks = Wrapped("forward", [(p, self._around(n)) for n, p in networks])

    def rewind(self) -> None:
        super().rewind()
        self.labels: dict[Path, Tensor] = {}
        self._outputs: dict[Output, tuple[Tensor, Node, int]] = {}
        self._calls: dict[str, int] = {}
        self._adjusted_outputs: set[Output] = set()
        self._scaled: set[Node] = set()
        self._trains_weighted = self._trains_unweighted = False

    def run(
        self, step: Callable[[], Any], labels: dict[Path, Tensor], loss_of: Callable[[Any], Any]
    ) -> tuple[Any, Seen]:
        """`step`'s result, and the labels that reached its loss, as `seen_labels` gives them.

        `labels` are the batch's. `loss_of` gives the loss that the caller will back-propagate, if
        the step does not do that itself.
        """
        self.labels, token = labels, running.set(self)
        self._mark_labels()
        try:
            # Compiled networks stay so, and only the step's own code is not.
            with eager() if self._compiled else nullcontext(), self._networks, self:
                result = step()
            return result, self._concluded(loss_of(result))
        finally:
            running.reset(token)
            self.rewind()

    def _mark_labels(self) -> None:
        for path, part in self.labels.items():
            self.mark(part, Origins(frozenset([path])))

    def _concluded(self, loss: Any) -> Seen:
        if isinstance(loss, Tensor):
            self._before_backward(loss)
        has_other_task = OTHER_TASK in self.settled.values()
        if self._trains_unweighted and not self._trains_weighted:
            raise RuntimeError(
                "No loss was reweighted in this training step: it has none on both the "
                f"batch's labels and a module's scores for {len(self.weights)} classes. "
                f"{_OTHER_LABELS * has_other_task}{BY_HAND}"
            )
        if has_other_task and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{_OTHER_LABELS}Else, it is left unweighted, as `unweighted` would.", stacklevel=1
            )
        return self.seen

    def _around(self, name: str) -> Around:
        def around(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._in_network or not pop_if_innermost(self):
                return forward(*args, **kwargs)
            try:
                return self._network_call(name, forward, args, kwargs)
            finally:
                self._in_network = False
                push_mode(self)

        return around

    def _network_call(
        self, name: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        adjusted = len(self._adjusted_outputs)
        if any(self.origins(part).parts for part in tensors([*args, kwargs]).values()):
            with self:  # it takes the labels, so its loss may be inside
                output = forward(*args, **kwargs)
        else:
            self._in_network = True
            output = self._compiled.get(name, forward)(*args, **kwargs)
        return self._noted(name, output, adjusted < len(self._adjusted_outputs))

    def _noted(self, name: str, output: Any, is_adjusted: bool = False, edge: Any = None) -> Any:
        """`edge` is a lone tensor's node and number, if it may have changed in place since."""
        form, occurrence = self._adjusted.get(name), self._calls.get(name, 0)
        self._calls[name] = occurrence + 1
        if form is not None and not is_adjusted and not self.exempting and form.fits(output):
            scores, is_adjusted = form.scores(output), True
            output = form.replaced(output, form.shifted(scores, adjustment(self.weights)))
        for path, part in tensors(output).items():
            if self.exempting:
                self.settle(part, EXEMPT)
            elif (
                part.ndim
                and part.is_floating_point()
                and not any(part is known[0] for known in self._outputs.values())
            ):
                key = Output(name, occurrence, path)
                node, index = edge or (part.grad_fn, part.output_nr)
                self._outputs[key] = part, node, index
                self.mark(part, Origins(outputs=frozenset([key])))
                if is_adjusted and (form is None or path == form.path):
                    self._adjusted_outputs.add(key)
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BACKWARD:
            for loss in tensors_among(args[:1]):
                self._before_backward(loss)
        result = super().__torch_function__(func, types, args, kwargs)
        if func in _MAKING_LOGITS and not torch.compiler.is_compiling():
            self._noted(f"{func.__name__}()", result, self.is_adjusted(args[0] if args else result))
        return result

    def has_our_classes(self, call: LossCall) -> bool:
        if call.binary and self._expected is not None:
            return self._expected.form.class_dim is None
        return super().has_our_classes(call)

    def is_on_the_labels(self, call: LossCall) -> bool:
        target, earlier = call.target, self.class_losses
        if self._expected is None:
            if any(scores is not call.input and not y.equal(target) for scores, y in earlier):
                raise RuntimeError(
                    "This training step has several losses on different labels, and it cannot be "
                    "told which are the class labels. Compute the other losses inside "
                    "`with labelshift_torch.unweighted():`."
                )
            return True
        if len(self.labels) != 1:  # as with several loaders: then the logits must be known too
            if not self._is_the_classifier(self.origins(call.input).outputs):
                return False
            if not self.labels:
                return True
        if any(target is part for part in self.labels.values()) or self.origins(target).parts:
            return True
        # Labels that went through NumPy, or that the loader has paired for mixup.
        paired = any(scores is call.input for scores, _ in earlier)
        arranged = (lambda y: y.flatten().sort().values) if paired else Tensor.flatten
        return any(arranged(target).equal(arranged(y.to(target))) for y in self.labels.values())

    def _is_the_classifier(self, outputs: Iterable[Output]) -> bool:
        outlets = self._expected.outlets if self._expected else {}
        return not outlets or any(output.site in outlets for output in outputs)

    def is_adjusted(self, values: Tensor) -> bool:
        adjusted = self._adjusted_outputs
        return bool(adjusted) and not adjusted.isdisjoint(self.origins(values).outputs)

    def checkpointed_loss(self, call: LossCall) -> Tensor:
        return call.run()  # and is weighted at the logits

    def _before_backward(self, loss: Tensor) -> None:
        if (start := loss.grad_fn) is None:
            return
        if self.on_loss is not None:
            self.on_loss(loss)
        if self.settled and self.settled.get(first_fork(start, self.settled)) == WEIGHTED:
            self._trains_weighted = True
            return
        edges, settled = self._reached(start)
        is_weighted = any(self.settled[node] == WEIGHTED for node in settled)
        is_weighted |= self.has_weighted and WEIGHTED not in self.settled.values()  # if compiled
        shared = []
        for edge, key in edges:
            meetings = [m for m in self.meetings() if key in m.of_scores.outputs]
            # Labels that went through NumPy meet nothing, but a step has some loss on them.
            is_only_hope = not (is_weighted or self.settled) and self._is_the_classifier({key})
            if not (meetings or is_only_hope) or not (logits := self.logits_at(key, meetings)):
                continue
            is_weighted, factors = True, self._row_factors(key, logits, meetings)
            if factors is None or edge.node in self._scaled:
                continue
            others = settled | {other.node for other, _ in edges} - {edge.node}
            if later := {node for node in others if edge.node in upstream(node, {edge.node})}:
                shared.append((edge, factors, later))
                continue
            self._scaled.add(edge.node)
            if (gradient := self._late_adjustment(key, edge, logits, loss)) is None:
                scale_gradient(edge, factors)
            else:
                replace_gradient(edge, loss, gradient)
        if shared:
            scale_own_gradients(loss, shared)
        self._trains_weighted |= is_weighted
        self._trains_unweighted |= not is_weighted and not self.is_all_exempt(loss)

    def _reached(self, start: Node) -> tuple[list[tuple[GradientEdge, Output]], set[Node]]:
        """The outputs that a backward pass reaches with no weights, and the settled nodes."""
        places = [(key, *place) for key, place in self._outputs.items()]
        rescaled = learnt_rescalings(self, {key: part for key, part, *_ in places})
        places += [(key, part, part.grad_fn, part.output_nr) for key, part in rescaled]
        # An output that was changed in place, or came from a checkpoint, has a later node too.
        nodes = [node for _, part, first, _ in places for node in (first, part.grad_fn)]
        reached = upstream(start, {*self.settled, *(node for node in nodes if node is not None)})
        edges = []
        for key, part, first, index in places:
            if first in reached or part.grad_fn in reached:
                early = first in reached or first in upstream(part.grad_fn, {first})
                edges.append(
                    (GradientEdge(first, index) if early else get_gradient_edge(part), key)
                )
        unsettled = [(edge, key) for edge, key in edges if edge.node not in self.settled]
        return unsettled, reached & self.settled.keys()

    def _late_adjustment(
        self, key: Output, edge: GradientEdge, logits: Logits, loss: Tensor
    ) -> Tensor | None:
        """The gradient for the step that first shows mixed rows, whose logits went unadjusted."""
        scores, form, *_ = logits
        if key.site not in self._adjusted or scores.grad_fn is not edge.node:
            return None
        return adjusted_gradient(self, loss, scores, form, self.weights_for(scores))

    def _row_factors(self, key: Output, logits: Logits, meetings: list[Meeting]) -> Tensor | None:
        """Each row's weight, shaped like its scores; None if they were adjusted instead."""
        scores, form, labels, _ = logits
        soft = form.is_one_hot(labels, scores)
        rows = form.rows(labels) if soft else labels.reshape(-1)
        if not self.seen:
            kept = min(
                [rows, *(m.labels for m in meetings if not m.of_labels.changed)], key=Tensor.numel
            )
            self.seen.append((rows.sum(0), None) if soft else (kept, -100))
        if key in self._adjusted_outputs:
            return None
        if any(m.of_labels.permuted for m in meetings) or are_mixed(rows):
            self._adjusted[key.site] = form
        weights = self.weights_for(scores)
        if not soft:
            return form.spread(
                row_weights(rows.round() if rows.is_floating_point() else rows, weights), scores
            )
        rows = rows - rows.amin(1, keepdim=True)  # without any label smoothing
        return form.spread(rows.to(weights) @ weights / rows.sum(1).clamp(min=1e-6), scores)

    def logits_at(self, key: Output, meetings: list[Meeting]) -> Logits | None:
        """The batch's labels where they fit this output's rows, else those that the loss took."""
        scores, parts = self._outputs[key][0], {p for m in meetings for p in m.of_labels.parts}
        if len(self.labels) > 1 and not self._is_the_classifier({key}):
            return None
        given: list[tuple[Path | None, Tensor]] = [
            (path, labels) for path, labels in self.labels.items() if path in parts or not meetings
        ]
        if self.given_labels is not None and len(self.labels) < 2:
            given = [(None, self.given_labels())]
        given += [(None, m.labels) for m in meetings if not m.of_labels.changed]
        expected = self._expected and self._expected.form
        for part, labels in given:
            forms = [
                f for f in possible_forms(scores, labels) if f.num_classes == len(self.weights)
            ]
            if expected is not None:
                forms = [f for f in forms if (f.class_dim is None) == (expected.class_dim is None)]
                forms.sort(key=lambda form: form.class_dim != expected.class_dim)
            if forms:
                outlet = self._expected and self._expected.outlets.get(key.site)
                inputs = outlet.inputs if outlet else "logits"
                form = ScoreForm(key.path, forms[0].class_dim, len(self.weights), inputs)
                return Logits(scores, form, labels, part)
        return None

    def all_logits(self) -> list[Logits]:
        """Every output of the running step that met the labels as class scores."""
        met = {
            key: [m for m in self.meetings() if key in m.of_scores.outputs] for key in self._outputs
        }
        found = (self.logits_at(key, meetings) for key, meetings in met.items() if meetings)
        return [logits for logits in found if logits is not None and logits.scores.requires_grad]
