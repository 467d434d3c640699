"""Everything that the first release offered is still there. Entries are added, never changed.

public_surface.json holds each public function's and class's parameters with their defaults, the
classes' attributes, and each subcommand's flags.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch

from trtllm_kimi import cli
from trtllm_kimi.ops.cuda import Kernel

PINNED = json.loads(Path(__file__).with_name("public_surface.json").read_text(encoding="utf-8"))


def parameters_of(function):
    """Spell each as "name", "*name" if it is keyword-only, with "=default" if it has one."""
    spelled = []
    for each in inspect.signature(function).parameters.values():
        mark = {each.KEYWORD_ONLY: "*", each.VAR_POSITIONAL: "...", each.VAR_KEYWORD: "**"}
        plain = isinstance(each.default, int | float | str | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if plain else "=?"
        spelled.append(mark.get(each.kind, "") + each.name + default)
    return spelled


def is_still_taken(old, new):
    """A parameter may gain a default, and a keyword-only one a position."""
    return any(new == each or new.startswith(f"{each}=") for each in (old, old.removeprefix("*")))


def resolve(name):
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for attribute in path.split("."):
        found = getattr(found, attribute)
    return found


@pytest.mark.parametrize("name", PINNED["signatures"])
def test_old_calls_still_bind(name):
    old, new = PINNED["signatures"][name].split(), parameters_of(resolve(name))
    for place, parameter in enumerate(old):
        candidates = new if parameter.startswith("*") else new[place : place + 1]
        assert any(is_still_taken(parameter, each) for each in candidates), (parameter, new)
    added = [each for each in new if not any(is_still_taken(was, each) for was in old)]
    assert all("=" in each or each.startswith(("**", "...")) for each in added), added


@pytest.mark.parametrize("name", PINNED["attributes"])
def test_classes_keep_their_attributes(name):
    found = resolve(name)
    fields = {*getattr(found, "__dataclass_fields__", ()), *getattr(found, "model_fields", ())}
    assert set(PINNED["attributes"][name].split()) - {*dir(found), *fields} == set()


@pytest.mark.parametrize("command", PINNED["flags"])
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    offered = set(capsys.readouterr().out.replace(",", " ").split())
    assert set(PINNED["flags"][command].split()) - offered == set()


def test_kernel_whose_struct_is_packed_by_position(hopper_device, tmp_path):
    (source := tmp_path / "add.cu").write_text(
        "#include <ptx.cuh>\nstruct Params { int* values; };\n"
        "KERNEL(32, 1) add(PARAMS(Params) p) { p.values[threadIdx.x] += AMOUNT; }"
    )
    values = torch.zeros(32, dtype=torch.int32, device=hopper_device)
    kernel = Kernel(source, "add", params="P", threads=32, defines={"AMOUNT": 3})
    assert kernel.refusal(values.device) is None
    kernel.launch(values.device, (1, 1, 1), values.data_ptr())
    assert values.tolist() == [3] * 32


def test_a_positional_format_that_does_not_fit_the_struct_is_a_refusal(tmp_path):
    pytest.importorskip("cuda.bindings")
    (source := tmp_path / "idle.cu").write_text(
        "#include <ptx.cuh>\nstruct Params { int* values; };\n"
        "KERNEL(32, 1) idle(PARAMS(Params) p) {}"
    )
    kernel = Kernel(source, "idle", params="PP", threads=32)
    assert "its format packs 16 bytes" in kernel.refusal(torch.device("cuda", 0))
