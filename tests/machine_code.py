"""Finds one kind of wrong code in a Hopper kernel's SASS, with no GPU.

ptxas 12.8, which Triton 3.6 ships, can drop the copy of a matrix descriptor into its uniform
registers. The matrix unit then reads shared memory wherever their old contents point. The PTX is
right, so only the SASS shows it, and it comes and goes with tile shapes.
"""

import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([^\s;]+)\s*([^;]*);")
_WRITES_UNIFORM = re.compile(r"U[A-Z]|[RS]2UR|REDUX|VOTEU")


def unset_descriptors(sass):
    """Return the matrix instructions of one kernel whose descriptor is unset on some path."""
    code = {int(at, 16): rest for at, *rest in _INSTRUCTION.findall(sass)}
    unset_at, pending, found = {}, [(0, frozenset(range(64)))], {}
    while pending:
        at, unset = pending.pop()
        if at not in code or (at in unset_at and unset <= unset_at[at]):
            continue
        unset = unset_at[at] = unset | unset_at.get(at, frozenset())
        predicate, opcode, operands = code[at]
        if unset & _descriptor_registers(operands):
            found[at] = f"{at:#x}: {opcode} {operands}"
        if opcode.startswith("BRA"):
            pending.append((int(operands.split()[-1], 16), unset))
        conditional = predicate or "," in operands
        if conditional or not opcode.startswith(("BRA", "EXIT")):
            pending.append((at + 16, _after(opcode, operands, unset)))
    return [found[at] for at in sorted(found)]


def _registers(text, width=1):
    return {int(first) + i for first in re.findall(r"\bUR(\d+)", text) for i in range(width)}


def _descriptor_registers(operands):
    """Return the registers of B's descriptor, and of A's unless A is itself in registers."""
    before, _, after = operands.partition("gdesc[")
    registers = sorted(_registers(after.partition("]")[0], 4))
    return set(registers if before.count(",") == 1 else registers[2:])


def _after(opcode, operands, unset):
    """A result is unset if any of its sources is."""
    if not _WRITES_UNIFORM.match(opcode):
        return unset
    target, _, sources = operands.partition(",")
    wide = ".64" in opcode
    written = _registers(target, 2 if wide or ".WIDE" in opcode else 1)
    return unset | written if unset & _registers(sources, 2 if wide else 1) else unset - written
