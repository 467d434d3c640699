"""Random generation steps for decode and verify, and a float64 model of them.

The model shares no code with the ops, their references included.
"""

import dataclasses
import math

import torch
import torch.nn.functional as F

from tests.numerics import relative_error
from trtllm_kimi.ops.kda_verify import DraftRecords, kda_commit, kda_verify
from trtllm_kimi.ops.tiers import Tier

# One rounding of the output to the activation dtype; float32 sums elsewhere.
OUTPUT_LIMIT = {torch.float32: 1e-5, torch.float16: 5e-4, torch.bfloat16: 4e-3}
STATE_LIMIT = 1e-5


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
BARE = Form(conv=False, norm=False, lower_bound=None, key_size=64)
GDN = Form(heads=4, key_heads=2, value_size=64, lower_bound=None, gdn=True)


def spaced(*shape, dtype, device):
    """Return random rows with a gap after each, as TensorRT-LLM's interleaved pools have."""
    size = torch.Size(shape[1:]).numel()
    return torch.randn(shape[0], size + 32, device=device).to(dtype)[:, :size].view(shape)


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
            "state_indices": slots if isinstance(slots, torch.Tensor) else self.indices(slots),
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


def probe(backend, xs, *, heads=1, size=128, g=0.0, beta=0.5):
    """Return activated tokens with q = k = e0 and v = x e0. Each moves S[0][0] towards its x."""
    like = {"dtype": backend.dtype, "device": backend.device}
    key = torch.zeros(len(xs), heads, size, **like)
    key[..., 0] = 1
    return {
        "q": key,
        "k": key,
        "v": key * torch.tensor(xs, **like)[:, None, None],
        "g": torch.full_like(key, g),
        "beta": torch.full(key.shape[:2], beta, **like),
        "use_gate_in_kernel": False,
        "use_beta_sigmoid_in_kernel": False,
    }


def int32(backend, *values):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)


def capture(function):
    """Warm up, then return a captured graph of `function` and its result."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


class Speculating(Layer):
    """A layer with records, which start as NaN."""

    def __init__(self, form, backend, capacity=8, **options):
        super().__init__(form, backend, **options)
        self.conv_pool = self.windows if form.conv else None
        self.records = DraftRecords.allocate(capacity, self.state, self.conv_pool)
        for record in self.records:
            if record is not None:
                record.fill_(math.nan)

    def verify(self, tokens, slots, accepted):
        call = self.arguments(tokens, slots)
        out = torch.full_like(call["v"], math.nan)
        return kda_verify(
            **call, records=self.records, num_accepted=self.indices(accepted), out=out
        )

    def commit(self, slots, accepted):
        kda_commit(
            state_pool=self.state,
            conv_pool=self.conv_pool,
            records=self.records,
            state_indices=self.indices(slots),
            num_accepted=self.indices(accepted),
        )
