"""Follows one thread through the integer instructions of PTX, to see which addresses it touches."""

import operator
import re

_IDLE = ("st", "bar", "barrier", "griddepcontrol", "prefetch", "fence")
_MOST_STEPS = 50_000


class Unknowable(Exception):
    """The thread's way depends on data, or on an instruction that is not followed."""


def _truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else None


_PLAIN = {
    "mov": int, "cvta": int, "add": operator.add, "sub": operator.sub, "neg": operator.neg,
    "not": operator.invert, "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "min": min, "max": max, "abs": abs, "div": _truncated,
}  # fmt: skip


def _as(kind, value):
    bits = 1 if kind == "pred" else int(kind[1:])
    value %= 1 << bits
    return value - (1 << bits) if kind[0] == "s" and value >> bits - 1 else value


def _computed(name, modes, raw):
    """None for what is unknown."""
    if name == "selp" and raw[2] is not None:
        return raw[0] if raw[2] else raw[1]
    if None in raw or not modes or any(re.match(r"b?f\d|e\d", mode) for mode in modes):
        return None
    kind = modes[-1]
    x = [_as(kind, value) for value in raw]
    if name in _PLAIN:
        return result if (result := _PLAIN[name](*x)) is None else _as(kind, result)
    if name in ("mul", "mad"):
        return (x[0] * x[1] >> int(kind[1:]) * (modes[0] == "hi")) + sum(raw[2:])
    if name in ("shl", "shr"):
        return (operator.lshift if name == "shl" else operator.rshift)(
            x[0], min(_as("u32", raw[1]), 64)
        )
    if name == "bfe":
        return _as(f"{kind[0]}{raw[2]}", x[0] >> raw[1])
    if name == "bfi":
        field = (1 << raw[3]) - 1 << raw[2]
        return x[1] & ~field | x[0] << raw[2] & field
    if name == "setp" and len(modes) == 2:
        return int(getattr(operator, modes[0])(*x))
    return _as(modes[-2], x[0]) if name == "cvt" else None


class Ptx:
    def __init__(self, text):
        body = re.sub(r"//.*", "", text.partition(".entry")[2].partition("{")[2])
        self.steps, self.labels = [], {}
        for line in re.sub(r"(\$L\w+):", r"\1:;", body).split(";"):
            line = line.strip().lstrip("{} \n\t")
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.steps)
            elif line and line[0] != ".":
                unless, guard, op, rest = re.match(
                    r"(?s)(?:@(!?)(\S+)\s+)?(\S+)(.*)", line
                ).groups()
                operands = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
                self.steps.append((bool(unless), guard, op.split("."), operands))

    def addresses(self, parameters, block, thread):
        registers, found, at = {"%tid.x": thread, "%ctaid.x": block}, set(), 0

        def value(operand):
            base, _, offset = operand.strip("[]").partition("+")
            if re.fullmatch(r"-?(\d+|0x\w+)U?", base):
                return int(base.rstrip("U"), 0)
            known = 0 if base.endswith("_param_0") else registers.get(base)
            return known if known is None or not offset else known + int(offset)

        def needed(operand):
            if (known := value(operand)) is None:
                raise Unknowable(operand)
            return known % 2**64

        for _ in range(_MOST_STEPS):
            unless, guard, (name, *modes), operands = self.steps[at]
            at += 1
            if guard and bool(needed(guard)) == unless:
                continue
            if name == "ret":
                return found
            if name in ("red", "atom", "cp", "call", "ldmatrix", "brx"):
                raise Unknowable(name)
            if name in ("ld", "st") and modes[0] == "global":
                found.add(needed(operands[name == "ld"]))
            if name == "bra":
                at = self.labels[operands[0]]
            elif name not in _IDLE and operands:
                target, result = operands[0], None
                if name == "ld" and modes[0] == "param" and modes[1][0] in "usb":
                    word = parameters[needed(operands[1]) :][:8]
                    result = _as(modes[1], int.from_bytes(word, "little"))
                elif name != "ld" and target[0] != "{":
                    result = _computed(name, modes, list(map(value, operands[1:])))
                registers |= dict.fromkeys(re.findall(r"[%\w]+", target), result)
        raise Unknowable("a long loop")
