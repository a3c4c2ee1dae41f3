"""Finds a model's repeated blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import nn

from spotweld.errors import OptionError
from spotweld.options.record import advice

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, class_names: Sequence[str] = ()) -> list[nn.Module]:
    """The outermost modules of the named classes or, without names, of those that repeat."""
    present = {name for module in model.modules() for name in _class_names(module)}
    for name in class_names:
        if name not in present:
            raise OptionError(
                f"compile.blocks names {name!r}, and the model has no module of that class"
                f"{advice(name, present)}"
            )
    # diffusers' models say which their blocks are.
    names = set(class_names or getattr(model, "_repeated_blocks", None) or ())
    found = list(_outermost(model, lambda module: not names.isdisjoint(_class_names(module))))
    found = found or _repeated(model, _CONTAINERS) or _repeated(model, (nn.Module,))
    if not found:
        raise OptionError(
            f'compile.region is "blocks", but nothing repeats in this {type(model).__name__}:'
            ' name its blocks\' classes in compile.blocks, or use the region "model"'
        )
    return list(dict.fromkeys(found))


def _class_names(module: nn.Module) -> list[str]:
    return [kind.__name__ for kind in type(module).__mro__]


def _outermost(root: nn.Module, is_block: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in root.children():
        if is_block(child):
            yield child
        else:
            yield from _outermost(child, is_block)


def _structure(module: nn.Module) -> Hashable:
    parameters = module.named_parameters()
    shapes = [(name, p.shape) for name, p in parameters if not nn.parameter.is_lazy(p)]
    return tuple(map(type, module.modules())), tuple(shapes)


def _could_be_block(module: nn.Module) -> bool:
    is_single_layer = type(module).__module__.startswith("torch.") and not any(
        True for _ in module.children()
    )
    has_forward = type(module).forward is not nn.Module.forward
    return has_forward and not is_single_layer and next(module.parameters(), None) is not None


def _repeated(model: nn.Module, parents: tuple[Any, ...]) -> list[nn.Module]:
    # A block that is used several times counts several times.
    children = [
        child
        for parent in model.modules()
        if isinstance(parent, parents)
        for child in (
            parent if isinstance(parent, nn.ModuleList | nn.Sequential) else parent.children()
        )
        if child is not None and _could_be_block(child)
    ]
    structures = {child: _structure(child) for child in children}
    twins, namesakes = Counter(map(structures.get, children)), Counter(map(type, children))
    copied = {type(child) for child in children if twins[structures[child]] > 1} - {nn.Sequential}

    def is_block(module: nn.Module) -> bool:
        if module not in structures or namesakes[type(module)] < 2:
            return False
        if type(module) in copied or twins[structures[module]] > 1:
            return True
        # Stages of different widths are no blocks themselves, if they are made of some.
        return not any(True for _ in _outermost(module, is_block))

    return list(_outermost(model, is_block))
