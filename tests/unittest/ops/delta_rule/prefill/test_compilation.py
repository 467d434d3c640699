"""kda_prefill under torch.compile and CUDA graphs, and what it compiles and allocates itself."""

import pytest
import torch

from tests.conftest import Backend
from tests.numerics import same_bits
from tests.prefill_cases import (
    PER_TOKEN,
    assert_matches,
    exact,
    make_case,
    offsets,
    run,
    run_in_place,
    with_snapshots,
)
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan, kda_prefill
from trtllm_kimi.ops.runtime.cuda import driver
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier, record_tiers


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def kernel(request):
    with force_tier(Tier(request.param)):
        yield Backend(Tier(request.param), torch.device("cuda", 0), torch.bfloat16)


def test_torch_compile_holds_the_op_whatever_the_lengths(tuned_backend):
    torch.compiler.reset()
    compiled = torch.compile(kda_prefill, fullgraph=True, backend="aot_eager")
    for lengths, stance in (([5, 9], "default"), ([11, 3], "fail_on_recompile")):
        case = with_snapshots(make_case(tuned_backend, lengths), [[2], [0]], [[2], [-1]])
        expected = run(case)
        with torch.compiler.set_stance(stance):
            out = compiled(**case, plan=KdaPrefillPlan.build(lengths, tuned_backend.device))
        assert all(map(same_bits, (out, case["state_pool"]), expected))


@pytest.mark.hopper
def test_k3_takes_the_tuned_kernel_by_default():
    case = make_case(Backend(Tier.HOPPER, torch.device("cuda", 0), torch.bfloat16), [9], heads=12)
    with record_tiers() as taken:
        run(with_snapshots(case, [[2]], [[1]]))
    assert taken == {"kda_prefill": {Tier.HOPPER}}


@pytest.mark.gpu
@pytest.mark.parametrize("snapshots", [False, True])
def test_graph_replays_with_new_lengths_and_slots(kernel, snapshots):
    case = make_case(kernel, [1, 1, 2998], heads=6, spare_slots=2)
    if snapshots:
        case = with_snapshots(case, [[0], [0], [0]], [[-1], [-1], [-1]])
    live = case | {"state_pool": case["state_pool"].clone()}
    run_in_place(live)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kda_prefill(**live)
    for lengths, slots in (([65, 300, 0], [3, 2, -1]), ([2900, 0, 100], [0, 1, 2])):
        case["cu_seqlens"].copy_(offsets(lengths, kernel.device))
        case["state_indices"].copy_(torch.tensor(slots))
        case["has_initial_states"][1] ^= True
        if snapshots:
            case["snapshot_positions"][0], case["snapshot_indices"][0] = lengths[0] // 2, 4
        live["state_pool"].copy_(case["state_pool"])
        graph.replay()
        assert_matches(case, (out, live["state_pool"]), exact(case))


@pytest.mark.gpu
def test_eager_call_reads_nothing_back(kernel):
    case = with_snapshots(make_case(kernel, [70, 3]), [[2], [0]], [[2], [-1]])
    expected = run(case)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = run(case | {"plan": KdaPrefillPlan.build([70, 3], kernel.device)}), run(case)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(case, got[0], expected)
    assert all(map(same_bits, got[1], expected))


@pytest.mark.gpu
def test_new_lengths_compile_nothing_and_keep_no_memory(kernel, monkeypatch):
    import triton

    full = make_case(kernel, [300] * 16, heads=12)

    def prefill(rows, length):
        case = full | {name: full[name][: rows * length] for name in PER_TOKEN}
        case |= {x: full[x][:rows] for x in ("state_indices", "has_initial_states")}
        case["cu_seqlens"] = offsets([length] * rows, kernel.device)
        if length % 2:
            case["plan"] = KdaPrefillPlan.build([length] * rows, kernel.device)
        if length % 3 == 0:
            case["has_initial_states"] = None
        run_in_place(case)

    def fail(*args, **kwargs):
        pytest.fail("compiled after warm-up")

    prefill(16, 300)
    held = torch.cuda.memory_allocated()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", fail)
    call_driver = driver._call
    monkeypatch.setattr(
        driver, "_call", lambda name, *a: fail() if "ModuleLoad" in name else call_driver(name, *a)
    )
    for rows in (1, 3, 16):
        for length in range(1, 301):
            prefill(rows, length)
    assert torch.cuda.memory_allocated() <= held
