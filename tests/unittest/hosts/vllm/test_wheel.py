"""The plugin against the source in vLLM's real wheel, which is read and never imported.

`.ci/run` fetches it: `pip download --no-deps -d .venv/hosts vllm==0.35.0`.
"""

import ast
import functools
import os
import sys
import zipfile
from importlib.metadata import PathDistribution, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from trtllm_kimi.hosts import vllm as plugin

OURS = {
    path.stem: ast.parse(path.read_text()) for path in Path(plugin.__file__).parent.glob("*.py")
}
CLASSES = {n.name: n for tree in OURS.values() for n in tree.body if isinstance(n, ast.ClassDef)}
MLA_COMMON = "vllm.model_executor.layers.attention.mla_attention"
K3 = "vllm.models.kimi_k3.nvidia"


@functools.cache
def wheel():
    found = sorted(Path(sys.prefix, "hosts").glob(f"vllm-{plugin.SUPPORTED_VERSION}.*.whl"))
    if not found:
        stop = pytest.fail if os.environ.get("TRTLLM_KIMI_REQUIRE_VLLM_WHEEL") else pytest.skip
        stop(f"no wheel of vLLM {plugin.SUPPORTED_VERSION} in {sys.prefix}/hosts")
    return zipfile.ZipFile(found[-1])


@functools.cache
def parse(module):
    for suffix in (".py", "/__init__.py"):
        if (name := module.replace(".", "/") + suffix) in wheel().NameToInfo:
            return ast.parse(wheel().read(name))
    return None


def imports(tree, module=""):
    """Map each name imported with `from` to its module and its name there."""
    return {
        alias.asname or alias.name: (
            f"{module}.{node.module}" if node.level else node.module,
            alias.name,
        )
        for node in reversed(list(ast.walk(tree)))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }


def resolve(module, name):
    """Return the module that defines a name, and the definition. A submodule's is its tree."""
    if (tree := parse(f"{module}.{name}")) is not None:
        return f"{module}.{name}", tree
    tree = parse(module)
    assert tree is not None, f"vLLM has no {module}"
    guarded = [line for node in tree.body if isinstance(node, ast.If) for line in node.body]
    for node in tree.body + guarded:
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if name in (getattr(node, "name", None), *(getattr(t, "id", None) for t in targets)):
            return module, node
    assert name in imports(tree, module), f"{module} has no {name}"
    return resolve(*imports(tree, module)[name])


def lineage(module, name):
    """Return a vLLM class and its ancestors within vLLM."""
    module, node = resolve(module, name)
    found = [node]
    known = imports(parse(module), module)
    for base in (each.value if isinstance(each, ast.Subscript) else each for each in node.bases):
        if isinstance(base, ast.Name) and known.get(base.id, (module,))[0].startswith("vllm"):
            found += lineage(module, base.id)
    return found


def methods(classes):
    functions = [f for cls in reversed(classes) for f in cls.body if isinstance(f, ast.FunctionDef)]
    return {function.name: function for function in functions}


def members(classes):
    """Return the names of methods, class attributes and fields, and all that `self` is given."""
    names = set(methods(classes))
    for node in (node for cls in classes for node in ast.walk(cls)):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "attr", None) or getattr(node, "id", None))
    return names


def parameters(function):
    return [each.arg for each in function.args.args + function.args.kwonlyargs]


def subclasses(tree):
    """Yield each of our classes that derives from vLLM's, with all its ancestors there."""
    known = imports(tree)
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    for node in classes.values():
        module, _, name = ast.unparse(node.bases[-1]).rpartition(".") if node.bases else ("",) * 3
        home = known.get(module or name, ("",))
        if home[0].startswith("vllm") and node.name != "KdaLayer":  # That one is a mixin.
            mixins = [CLASSES[base.id] for base in node.bases[:-1]]
            yield [node, *mixins], lineage(*((".".join(home), name) if module else home))


def attributes_of(owner, nodes):
    found = (node for each in nodes for node in ast.walk(each) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if ast.unparse(node.value) in owner}


@pytest.mark.parametrize("module", OURS)
def test_all_that_we_import_exists(module):
    for home, name in imports(OURS[module]).values():
        if home.partition(".")[0] == "vllm" and home != "vllm":
            resolve(home, name)


def test_overrides_have_vllms_signatures_and_use_attributes_that_exist():
    overridden = set()
    for ours, theirs in (pair for tree in OURS.values() for pair in subclasses(tree)):
        originals = methods(theirs)
        for name, method in methods(ours).items():
            if name in originals and name != "__init__" and not method.args.kwarg:
                assert parameters(method) == parameters(originals[name]), (ours[0].name, name)
                overridden.add(name)
        # The rest are set by helper functions.
        elsewhere = {"_k_scale", "need_to_return_lse_for_decode"}
        missing = attributes_of({"self"}, ours) - members(ours + theirs) - elsewhere
        assert not missing, ours[0].name
    # A hook that vLLM renamed would otherwise pass as a method of our own.
    assert overridden >= {
        *("_forward", "_forward_prefill_fused", "_build_decode", "forward_mqa", "schedule"),
        *("get_attn_backend", "get_builder_cls", "_get_recoverssm_context"),
        *("get_supported_kernel_block_sizes", "supports_device_cpu_query_lens_mismatch"),
    }


def test_kda_metadata_has_the_fields_that_we_read():
    read = attributes_of({"m", "self._metadata"}, [OURS["kda_step"]])
    assert "checkpoint" in read
    shared = members(lineage("vllm.v1.attention.backends.gdn_attn", "GDNAttentionMetadata"))
    assert read - shared == {"spec_token_start", "recoverssm_context"}
    assert read <= members(lineage(f"{K3}.kda_metadata", "KimiK3KDAMetadata"))
    checkpoint = "vllm.model_executor.layers.mamba.checkpoint", "MambaPrefillCheckpointMetadata"
    assert attributes_of({"m.checkpoint"}, [OURS["kda_step"]]) <= members(lineage(*checkpoint))
    _, null_block = resolve("vllm.v1.attention.backends.utils", "NULL_BLOCK_ID")
    assert ast.literal_eval(null_block.value) == 0


def test_our_commit_takes_the_arguments_of_the_one_that_it_replaces():
    theirs = methods(lineage(f"{K3}.ops.recoverssm", "KDARecoverSSMCommitContext"))
    assert parameters(methods([CLASSES["ReplayCommit"]])["commit"]) == parameters(theirs["commit"])
    used = attributes_of({"context"}, lineage(f"{K3}.kda_metadata", "KimiK3KDAMetadata"))
    assert used == {"commit"}


def test_the_experts_least_width_is_set_where_vllm_reads_it():
    """Only a run on 16 ranks would show otherwise, by a third more memory."""
    hook = methods([CLASSES["_Hooks"]])["_experts"]
    model = methods(lineage(f"{K3}.model", "KimiLinearModel")[:1])["__init__"]
    ours = attributes_of({"self._config.model_config"}, [hook])
    assert ours == attributes_of({"vllm_config.model_config"}, [model]) == {"hf_text_config"}
    name = "'min_moe_intermediate_per_partition'"
    assert name in ast.unparse(hook)
    assert f"getattr(config, {name}" in ast.unparse(resolve(f"{K3}.model", "KimiMoE")[1])


@pytest.mark.parametrize(
    "path",
    ["offload_config.uva.cpu_offload_gb", "model_config.enable_cumem_allocator"],
)
def test_options_of_modes_that_no_gpu_test_starts_exist(path):
    assert f"config.{path}" in ast.unparse(OURS["support"])
    owner = "VllmConfig"
    for name in path.split("."):
        fields = (n for n in resolve("vllm.config", owner)[1].body if isinstance(n, ast.AnnAssign))
        [owner] = [ast.unparse(field.annotation) for field in fields if field.target.id == name]


def test_the_fp8_shim_calls_what_vllm_offers():
    offered = methods(lineage(MLA_COMMON, "MLACommonImpl"))
    assert parameters(offered["_concat_k_nope_k_pe"])[1:] == ["k_nope", "k_pe"]
    assert parameters(offered["do_kv_cache_update"])[1:7] == [
        *("kv_c_normed", "k_pe", "kv_cache", "slot_mapping", "kv_cache_dtype", "k_scale")
    ]
    assert parameters(offered["forward_mha"])[1:8] == [
        *("q", "kv_c_normed", "k_pe", "kv_c_and_k_pe_cache", "attn_metadata", "k_scale", "output")
    ]


def test_the_fp8_shim_is_still_needed():
    """When this fails, delete fp8_cache.py, or register its layer in place of patching."""
    classes = lineage(f"{K3}.mla", "MultiHeadLatentAttention")
    assert "PluggableLayer" not in [cls.name for cls in classes]
    prefill = methods(classes)["_forward_prefill_fused"]
    asserted = [ast.unparse(n.test) for n in ast.walk(prefill) if isinstance(n, ast.Assert)]
    assert "fp8_prefill" in asserted
    _, layer = resolve(f"{K3}.model", "KimiDecoderLayer")
    assert "self.self_attn = MultiHeadLatentAttention(" in ast.unparse(layer)


def test_installing_beside_vllm_moves_none_of_its_packages():
    [info] = {name.partition("/")[0] for name in wheel().namelist() if ".dist-info/" in name}
    theirs = map(Requirement, PathDistribution(zipfile.Path(wheel(), f"{info}/")).requires)
    pins = {r.name: s.version for r in theirs for s in r.specifier if s.operator == "=="}
    assert "torch" in pins
    for ours in map(Requirement, requires("trtllm-kimi")):
        if ours.name in pins and "extra" not in str(ours.marker):
            assert ours.specifier.contains(pins[ours.name]), ours
