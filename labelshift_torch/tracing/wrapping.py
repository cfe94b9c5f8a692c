"""Wrapping the methods of single objects for a while. No class or module is ever patched."""

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

from .score_form import ScoreForm

Around = Callable[..., Any]  # takes the original method, then its arguments


class Wrapped:
    """Within a `with`, each owner's method `name` runs through its `around`. It can be reused.

    Forward hooks would miss `self.forward(x)` and scripted modules. This writes to the owner's
    own dictionary, since compiled modules redirect `setattr`.
    """

    def __init__(self, name: str, arounds: Iterable[tuple[object, Around]]) -> None:
        self._name = name
        self._slots = [
            (vars(owner), around, _wrapper(around, getattr(owner, name)))
            for owner, around in arounds
        ]
        self._covered: list[tuple[dict[str, Any], Any]] = []  # such as another wrapper

    def __enter__(self) -> None:
        name = self._name
        for attributes, around, wrapper in self._slots:
            if name in attributes:
                self._covered.append((attributes, own := attributes[name]))
                wrapper = wrapper if own is wrapper.__wrapped__ else _wrapper(around, own)
            attributes[name] = wrapper

    def __exit__(self, *_: object) -> None:
        name = self._name
        for slot in self._slots:
            slot[0].pop(name, None)
        while self._covered:
            attributes, own = self._covered.pop()
            attributes[name] = own


def _wrapper(around: Around, method: Callable[..., Any]) -> Any:
    return update_wrapper(partial(around, method), method, updated=())


def wrapped(owner: object, name: str, around: Around) -> Wrapped:
    return Wrapped(name, [(owner, around)])


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    """By names that do not change when torch.compile wraps one of them; the wrapper stands in."""
    found: dict[str, nn.Module] = {}
    for name, part in module.named_modules():
        found.setdefault(".".join(key for key in name.split(".") if key != "_orig_mod"), part)
    return found


class EditedLogits(Wrapped):
    """Within a `with`, the logits of `outlets` pass through `edit`, which may return None.

    A step may call a whole module or only a part of it; the outermost call is edited.
    """

    def __init__(
        self,
        module: nn.Module,
        outlets: dict[str, ScoreForm],
        edit: Callable[[ScoreForm, Tensor], Tensor | None],
    ) -> None:
        self._edit, self._inside, self.was_used = edit, False, False
        parts = submodules(module)
        present = [name for name in outlets if name in parts]
        super().__init__("forward", [(parts[n], self._around(outlets[n])) for n in present])

    def __enter__(self) -> None:
        self._inside = self.was_used = False
        super().__enter__()

    def _around(self, form: ScoreForm) -> Around:
        def around(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return forward(*args, **kwargs)
            self._inside = True
            output = forward(*args, **kwargs)
            self._inside = False
            if not form.fits(output):
                return output
            self.was_used = True
            edited = self._edit(form, form.scores(output))
            return output if edited is None else form.replaced(output, edited)

        return around
