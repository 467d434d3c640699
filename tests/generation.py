"""Random generation steps for decode and verify, and a float64 model of them.

The model shares no code with the ops, their references included.
"""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from tests.layouts import spaced
from tests.numerics import raw_gate, relative_error
from trtllm_kimi.ops.delta_rule.conv import causal_conv_decode, causal_conv_prefill
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.delta_rule.reset import reset_recurrent_state_rows
from trtllm_kimi.ops.delta_rule.step import DraftRecords, kda_commit, kda_decode, kda_verify
from trtllm_kimi.ops.runtime.tiers import Tier

# One rounding of the output to the activation dtype; float32 sums elsewhere.
OUTPUT_LIMIT = {torch.float32: 1e-5, torch.float16: 5e-4, torch.bfloat16: 4e-3}
STATE_LIMIT = 1e-5
kernel_tiers = pytest.mark.parametrize(
    "tuned_backend", ["triton", pytest.param("hopper", marks=pytest.mark.hopper)], indirect=True
)


@dataclasses.dataclass(frozen=True)
class Form:
    """A layer's shape, and which stages run."""

    heads: int = 2
    key_heads: int = 2
    key_size: int = 32
    value_size: int = 32
    lower_bound: float | None = -5.0
    gdn: bool = False
    conv: bool = True
    norm: bool = True
    width: int = 4


K3 = Form(heads=1, key_heads=1, key_size=128, value_size=128)
TP8 = dataclasses.replace(K3, heads=12, key_heads=12)
BARE = Form(conv=False, norm=False, lower_bound=None, key_size=64)
GDN = Form(heads=4, key_heads=2, value_size=64, lower_bound=None, gdn=True)


class Layer:
    """Parameters and pools, with a float64 twin of the pools that `expect` advances.

    On the Hopper tier, heads have the one size that it takes.
    """

    def __init__(self, form, backend, slots=5, state_dtype=torch.float32):
        torch.manual_seed(0)
        if backend.tier is Tier.HOPPER:
            form = dataclasses.replace(form, key_size=128, value_size=128)
        self.form, self.dtype, self.device = form, backend.dtype, backend.device
        keys, values = form.key_heads * form.key_size, form.heads * form.value_size
        gates = form.heads * (1 if form.gdn else form.key_size)
        self.sizes = [keys, keys, values, values, gates, form.heads]
        channels = sum(self.sizes[:3])
        states = (slots, form.heads, form.value_size, form.key_size)
        self.state = spaced(*states, dtype=state_dtype, device=self.device)
        self.windows = spaced(slots, channels, form.width - 1, dtype=self.dtype, device=self.device)
        self.exact_state, self.exact_windows = self.state.double(), self.windows.double()
        self.A_log = torch.randn(form.heads, device=self.device) / 2
        self.dt_bias = torch.randn(gates, device=self.device) - 3
        self.conv_weight = torch.randn(channels, form.width, device=self.device) / 2
        self.norm_weight = torch.randn(form.value_size, device=self.device)

    def indices(self, values, dtype=torch.int32):
        """Return a list on the device, starting partway into its buffer."""
        if values is None or isinstance(values, torch.Tensor):
            return values
        return torch.tensor([0, *values], dtype=dtype, device=self.device)[1:]

    def tokens(self, count):
        """Return a packed projection: q, k, v, output gate, decay, beta."""
        pitch = -(-sum(self.sizes) // 16) * 16
        return torch.randn(count, pitch, device=self.device).to(self.dtype)[:, : sum(self.sizes)]

    def arguments(self, tokens, slots):
        """Return the keywords of `kda_decode` for a packed projection."""
        form = self.form
        q, k, v, gate, g, beta = tokens.split(self.sizes, 1)
        keys, values = (form.key_heads, form.key_size), (form.heads, form.value_size)
        found = {
            "q": q.unflatten(1, keys),
            "k": k.unflatten(1, keys),
            "v": v.unflatten(1, values),
            "g": g if form.gdn else g.unflatten(1, (form.heads, form.key_size)),
            "beta": beta,
            "state_pool": self.state,
            "state_indices": self.indices(slots),
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "lower_bound": form.lower_bound,
        }
        if form.conv:
            found |= {"conv_weight": self.conv_weight, "conv_pool": self.windows}
        if form.norm:
            found |= {"output_gate": gate.unflatten(1, values), "norm_weight": self.norm_weight}
            found["gate_activation"] = "silu" if form.gdn else "sigmoid"
        return found

    def expect(self, tokens, slot, keep=None):
        """Return one request's exact outputs, and advance the twin by the first `keep` tokens."""
        state, window, outputs = self.exact_state[slot], self.exact_windows[slot], []
        for index, token in enumerate(tokens.double()):
            output, state, window = self._step(token, state, window)
            outputs.append(output)
            if keep is None or index < keep:
                self.exact_state[slot], self.exact_windows[slot] = state, window
        return torch.stack(outputs)

    def assert_output(self, got, expected):
        assert got.dtype == self.dtype
        assert relative_error(got, expected) < OUTPUT_LIMIT[self.dtype]

    def assert_pools(self):
        assert relative_error(self.state, self.exact_state) < STATE_LIMIT
        assert torch.equal(self.windows.double(), self.exact_windows)

    def _step(self, token, state, window):
        form = self.form
        mixed, gate, g, beta = token.split([sum(self.sizes[:3]), *self.sizes[3:]])
        if form.conv:
            history = torch.cat([window, mixed[:, None]], 1)
            mixed, window = F.silu((history * self.conv_weight).sum(1)), history[:, 1:]
        q, k, v = mixed.split(self.sizes[:3])
        owner = torch.arange(form.heads, device=self.device) // (form.heads // form.key_heads)
        q, k = (x.view(form.key_heads, -1, 1)[owner] for x in (q, k))
        q, k = (x / (x.mT @ x + 1e-6).sqrt() for x in (q, k))
        g, rate = (
            (g + self.dt_bias).view(form.heads, 1, -1),
            self.A_log.double().exp()[:, None, None],
        )
        bound = form.lower_bound
        state = (
            state * (-rate * F.softplus(g) if bound is None else bound * (rate * g).sigmoid()).exp()
        )
        error = v.view(form.heads, -1, 1) - state @ k
        state = state + beta.sigmoid()[:, None, None] * error @ k.mT
        output = (state @ q).squeeze(2) * form.key_size**-0.5
        if form.norm:
            gate = (F.silu if form.gdn else torch.sigmoid)(gate.view_as(output))
            output = F.rms_norm(output, output.shape[1:], self.norm_weight.double(), 1e-5) * gate
        return output, state, window


def capture(function):
    """Warm up, then return a captured graph of `function` and its result."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


class Speculating(Layer):
    """A layer with records, which start as NaN, and a method for each op of a step.

    Given tensors for their lists, they can be captured. `changes` replace op arguments.
    """

    def __init__(self, form, backend, capacity=8, rows=None, **options):
        super().__init__(form, backend, **options)
        self.records = DraftRecords.allocate(capacity, self.state, self.conv_pool, rows=rows)
        for record in self.records:
            if record is not None:
                record.fill_(math.nan)

    @property
    def conv_pool(self):
        return self.windows if self.form.conv else None

    @property
    def pools(self):
        return [x for x in (self.state, self.conv_pool, *self.records) if x is not None]

    def verify(self, tokens, slots, accepted, **changes):
        call = self.arguments(tokens, slots)
        call["out"] = torch.full_like(call["v"], math.nan)
        return kda_verify(
            **call | changes, records=self.records, num_accepted=self.indices(accepted)
        )

    def commit(self, slots, accepted, **changes):
        kda_commit(
            state_pool=self.state,
            conv_pool=self.conv_pool,
            records=self.records,
            state_indices=self.indices(slots),
            num_accepted=self.indices(accepted),
            **changes,
        )

    def decode(self, tokens, slots, **changes):
        return kda_decode(**self.arguments(tokens, slots) | changes)

    def verify_and_keep(self, tokens, slots, **changes):
        none = torch.zeros_like(self.indices(slots))
        out = self.verify(tokens, slots, none, **changes)
        self.commit(slots, none + len(tokens) // len(slots))
        return out

    def conv_decode(self, tokens, slots, **changes):
        return self._convolve(causal_conv_decode, tokens, slots, **changes)

    def conv_prefill(self, tokens, slots, **changes):
        """Resume each slot with a context of one token."""
        bounds = torch.arange(len(slots) + 1, dtype=torch.int32, device=self.device)
        changes |= {"cu_seqlens": bounds, "has_initial_states": bounds[1:].bool()}
        return self._convolve(causal_conv_prefill, tokens, slots, **changes)

    def norm(self, tokens, slots, **changes):
        call = self.arguments(tokens, slots)
        return gated_rms_norm(call["v"], call["output_gate"], self.norm_weight, **changes)

    def reset(self, slots):
        slots = self.indices(slots)
        fresh = torch.zeros_like(slots, dtype=torch.bool)
        reset_recurrent_state_rows(self.state, slots, fresh, self.conv_pool)

    def _convolve(self, op, tokens, slots, **changes):
        x, slots = tokens[:, : len(self.conv_weight)], self.indices(slots)
        return op(x, self.conv_weight, conv_pool=self.windows, state_indices=slots, **changes)


# The ways to advance each slot's state and window by a token, and to shift its window alone.
ROUTES = {"decode": Speculating.decode, "verify": Speculating.verify_and_keep}
STEPS = ROUTES | {"conv decode": Speculating.conv_decode, "conv prefill": Speculating.conv_prefill}


class Probe(Speculating):
    """A layer in which q = k = e0 and v = x e0, so that each token moves S[0][0] towards its x.

    The inputs are raw, as the Hopper tier needs. The convolution, if any, multiplies the newest
    token by a gain at which SiLU changes nothing, so x must not be negative.
    """

    def __init__(self, form, backend, start=0.0, **options):
        super().__init__(form, backend, **options)
        self.gain = 16 if form.conv else 1
        for tensor in self.A_log, self.conv_weight, self.windows, self.state:
            tensor.zero_()
        self.conv_weight[:, -1] = self.gain
        self.state[:, :, 0, 0] = start * self.gain
        self.set_log_decay(0.0)

    def set_log_decay(self, g):
        self.dt_bias.fill_(raw_gate(g, self.form.lower_bound).item())

    def tokens_of(self, xs, beta=0.0):
        """Return a packed projection. `beta` is raw: 0 is a half, and -30 as good as nothing."""
        tokens, form = self.tokens(len(xs)).zero_(), self.form
        q, k, v, _, _, betas = tokens.split(self.sizes, 1)
        q[:, :: form.key_size] = k[:, :: form.key_size] = 1
        v[:, :: form.value_size] = v.new_tensor(xs)[:, None]
        betas.fill_(beta)
        return tokens

    def s(self, slot=0):
        """Return S[0][0], on which the heads must agree."""
        [value] = self.state[slot, :, 0, 0].unique().tolist()
        return value / self.gain

    def latest_xs(self, slot=0):
        """Return the window of v's first channel."""
        return self.windows[slot, sum(self.sizes[:2])].tolist()
