"""Runs a function and judges what it did against eager, and against eager in float64."""

import torch
from support import TOLERANCE, significant_strides
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map_only


def _is_dense_float(x):
    return torch.is_tensor(x) and x.is_floating_point() and x.layout is torch.strided


def copied(x, device=None, widen=False):
    """A copy with the same strides and alignment; with `widen`, of a float, in float64."""
    if x.layout is not torch.strided:
        return x.detach().clone()
    flat = x.new_empty(0).set_(x.untyped_storage()).to(device)
    flat = flat.double() if widen and x.is_floating_point() else flat
    layout = x.storage_offset(), x.shape, x.stride()
    copy = flat.new_empty(0).set_(flat.untyped_storage().clone(), *layout)
    if isinstance(x, torch.nn.Parameter):
        return torch.nn.Parameter(copy, x.requires_grad)
    return copy.requires_grad_(x.requires_grad)


def observe(fn, args, widen=False, aliases=False):
    """Outputs, arguments after the call and gradients, by label. `args` stay as they are."""
    args = tree_map_only(torch.Tensor, lambda x: copied(x, widen=widen), args)
    outputs = fn(*args)
    roots = [x for x in tree_leaves(outputs) if _is_dense_float(x) and x.requires_grad]
    leaves = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]
    gradients = ()
    if roots and leaves:
        generator = torch.Generator().manual_seed(0)
        # Eighths, which every type holds exactly.
        seeds = [(torch.randint(4, 12, x.shape, generator=generator) / 8).to(x) for x in roots]
        gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
    trees = {"output": outputs, "argument": args, "gradient": gradients}
    if aliases:
        tensors = [x for x in tree_leaves((args, outputs)) if torch.is_tensor(x) and x.numel()]
        storages = [x.untyped_storage().data_ptr() for x in tensors]
        trees["aliases"] = str(list(map(storages.index, storages)))
    return {
        f"{kind}{keystr(path)}": value.detach() if torch.is_tensor(value) else value
        for kind, tree in trees.items()
        for path, value in tree_leaves_with_path(tree)
    }


def briefly(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _largest(x):
    return float(x.nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def _numbers(x):
    x = x.to_dense().resolve_conj().cpu()
    return (torch.view_as_real(x.cdouble()) if x.is_complex() else x).double()


def _value_difference(actual, eager, references):
    rtol, atol = TOLERANCE.get(eager.dtype, (0, 0))
    if not (eager.is_floating_point() or eager.is_complex()):
        actual, eager = actual.to_dense().cpu(), eager.to_dense().cpu()
        wrong = actual != eager
    else:
        actual, eager = _numbers(actual), _numbers(eager)
        wrong = ~torch.isclose(actual, eager, rtol, atol, equal_nan=True)
        if wrong.any() and references and _numbers(references[0]).shape == eager.shape:
            # Rounding in another order is no fault while it is about as accurate as eager's.
            exact, *nearby = map(_numbers, references)
            error = max(_largest(other - exact) for other in (eager, *nearby))
            slack = max(atol, (rtol if nearby else atol) * _largest(exact)) + 4 * error
            wrong &= ~torch.isclose(actual, exact, rtol, slack, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements differ"
    return f"{count}; at {at} {actual[at].item()}, eager {eager[at].item()}"


def _difference(actual, eager, references, values, strides):
    if not (torch.is_tensor(eager) and torch.is_tensor(actual)):
        same = type(actual) is type(eager) and (actual == eager or eager != eager or not values)
        return None if same else f"{actual!r}, eager {eager!r}"
    for fact in ("shape", "dtype", "device", "layout"):
        if getattr(actual, fact) != getattr(eager, fact):
            return f"{fact} {getattr(actual, fact)}, eager {getattr(eager, fact)}"
    values = values and not eager.is_meta
    if values and (problem := _value_difference(actual, eager, references)):
        return problem
    has_strides = strides and eager.layout is torch.strided
    if has_strides and significant_strides(actual) != significant_strides(eager):
        return f"strides {actual.stride()}, eager {eager.stride()}"
    return None


def differences(actual, eager, references=(), values=True, strides=False):
    """How two observations differ.

    `references` is read only at need: the observation in float64, then any from nearby inputs.
    """
    if actual.keys() != eager.keys():
        return [f"results {sorted(actual)}, eager {sorted(eager)}"]

    def against(others):
        for label, value in eager.items():
            theirs = [other[label] for other in others if label in other]
            laid_out = strides and label.startswith("output")
            if problem := _difference(actual[label], value, theirs, values, laid_out):
                yield f"{label}: {problem}"

    return list(against([])) and list(against(list(references)))
