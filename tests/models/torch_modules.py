"""Modules as tutorials and papers' repositories write them, each with the shape of one input."""

import functools
import itertools
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

IMAGE, TOKENS, SERIES = (8, 8, 3), (6,), (6, 4)


class Tutorial(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 6, 3)
        self.fc = nn.Linear(24, 3)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.relu(self.conv2(x), inplace=True)
        return F.log_softmax(self.fc(x.view(x.size(0), -1)), dim=1)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 3, 1, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()
        )
        self.body = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.BatchNorm2d(8, momentum=0.3))
        self.shortcut, self.head = nn.Conv2d(4, 8, 1, 2), nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        out = self.body(x)
        out += self.shortcut(x)
        return self.head(torch.flatten(F.adaptive_avg_pool2d(F.relu(out), 1), 1))


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.Hardswish()),
            *(nn.Conv2d(8, 8, 3, padding="same", groups=8), nn.ReLU6()),
        )
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.features(x)
        return self.head((x * self.excite(x)).mean([2, 3]))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect")
        self.norm = nn.InstanceNorm2d(4, affine=True)
        self.up = nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2)
        self.head = nn.Conv2d(15, 3, 2, dilation=2)

    def forward(self, x):
        low = F.leaky_relu(self.norm(self.down(x)), 0.2)
        parts = [self.up(low), F.interpolate(low, scale_factor=2), F.pixel_shuffle(low, 2)]
        parts.append(F.interpolate(low, size=(8, 8), mode="bilinear", align_corners=True))
        return self.head(torch.cat(parts, 1)).amax((2, 3))


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 2, 2), nn.LazyLinear(3)
        self.pools = nn.ModuleList(
            [
                nn.MaxPool2d(2, ceil_mode=True),
                nn.MaxPool2d(3, 2, 1),
                nn.AvgPool2d(3, 2, 1, count_include_pad=False),
                nn.AvgPool2d(4, 2, 1, ceil_mode=True),
                nn.AdaptiveAvgPool2d((3, 2)),
                nn.AdaptiveMaxPool2d(2),
                nn.LocalResponseNorm(2),
            ]
        )

    def forward(self, x):
        x = self.conv(x)
        return self.head(torch.cat([pool(x).flatten(1) for pool in self.pools], 1))


class Activations(nn.Module):
    def __init__(self):
        super().__init__()
        kinds = "ELU SELU CELU GELU SiLU Mish Softplus Softsign PReLU Tanh LogSigmoid Hardtanh"
        self.kinds = nn.ModuleList(getattr(nn, name)() for name in kinds.split())
        self.first, self.head = nn.Linear(4, 6), nn.Bilinear(3, 6, 3)

    def forward(self, x):
        x = self.first(x)
        return self.head(F.glu(sum(kind(x) for kind in self.kinds) / 9), F.normalize(x))


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn, self.head = kind(4, 5, batch_first=True, **options), nn.LazyLinear(3)

    def forward(self, x):
        out, last = self.rnn(x)
        return self.head(
            out[:, -1] + (last[0] if isinstance(last, tuple) else last)[0].sum(1, True)
        )


class ByCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        state = x.new_zeros(x.size(0), 5), torch.zeros(x.size(0), 5)
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.head(state[0])


class TextCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4, padding_idx=0), nn.Linear(6, 3)
        self.convs = nn.ModuleList(nn.Conv1d(4, 3, size) for size in (2, 3))

    def forward(self, ids):
        x = self.embed(ids).permute(0, 2, 1)
        found = [F.max_pool1d(torch.tanh(conv(x)), 2).max(dim=2)[0] for conv in self.convs]
        return self.head(torch.cat(found, dim=1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 8), nn.Linear(8, 3)
        self.register_buffer("places", torch.sin(torch.arange(48.0)).view(6, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids):
        x = self.embed(ids) * math.sqrt(8) + self.places
        mask = ids == 0
        mask[:, 0] = False
        return self.head(self.encoder(x, src_key_padding_mask=mask).mean(1))


class TiedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(7, 8), nn.RMSNorm(8)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        scores = torch.einsum("btc,bsc->bts", q, k).masked_fill(
            torch.ones(6, 6).tril() == 0, -math.inf
        )
        x = x + scores.softmax(-1) @ v + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(x)[:, -1] / 4


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.zeros(1, 1, 8))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 3))

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1)
        return self.head(self.attention(x, x, x)[0][:, 0])


class Stopped(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.student, self.head = nn.Linear(4, 5), nn.Linear(4, 5), nn.Linear(5, 3)

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        h = self.student(x)
        return self.head(h + (h.sign() - h).detach() + target)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 3) for _ in range(4))

    def forward(self, x):
        scores, chosen = self.gate(x).topk(2)
        gates = torch.zeros(len(x), 4).scatter(1, chosen, scores.softmax(-1))
        return (torch.stack([expert(x) for expert in self.experts], 1) * gates.unsqueeze(-1)).sum(1)


def fine_tuned():
    module = Residual()
    module.stem.requires_grad_(False).eval()
    return module


def normed():
    first = nn.utils.parametrizations.weight_norm(nn.Linear(4, 6))
    return nn.Sequential(first, nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))


def volumes():
    layers = nn.Conv3d(2, 3, 2), nn.BatchNorm3d(3), nn.MaxPool3d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(24, 3))


EQUAL = {
    "tutorial": (Tutorial, IMAGE),
    "residual": (Residual, IMAGE),
    "fine-tuned": (fine_tuned, IMAGE),
    "mobile": (Mobile, IMAGE),
    "unet": (UNet, IMAGE),
    "pools": (Pools, IMAGE),
    "vision": (Vision, IMAGE),
    "volumes": (volumes, (5, 5, 5, 2)),
    "activations": (Activations, (4,)),
    "normed": (normed, (4,)),
    "stopped": (Stopped, (4,)),
    "experts": (Experts, (4,)),
    "lstm": (lambda: Recurrent(nn.LSTM, num_layers=2, bidirectional=True), SERIES),
    "gru": (lambda: Recurrent(nn.GRU), SERIES),
    "rnn": (lambda: Recurrent(nn.RNN, bias=False), SERIES),
    "cell": (ByCell, SERIES),
    "text cnn": (TextCNN, TOKENS),
    "encoder": (Encoder, TOKENS),
    "decoder": (TiedDecoder, TOKENS),
}


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.head = nn.Linear(4, 4), function, nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.function(self.first(x)))


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x[:, None] * x[..., None])


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (self.calls > 1000)


def branching(x):
    if x.sum() > 0:
        return x
    return -x


REFUSED = {
    "gradient for 'first.bias'": Reversal.apply,
    r"if x.sum\(\) > 0": branching,
    "draws from NumPy": lambda x: x + torch.tensor(np.random.normal(size=4), dtype=torch.float32),
    "depends on values": lambda x: x + x[x > 0].sum(),
    r"layer 'function' \(Spectrum\) needs the operator": Spectrum(),
    "fails on a batch": lambda x: x.view(-1, 5),
    "NaN or infinity on the data": lambda x: (x - 9).log(),
    "changes function.calls from call to call": Counting(),
    "changes its outputs from call to call": lambda x, calls=itertools.count(): x + next(calls),  # noqa: B008
}


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(7, 3, mode=mode) for mode in ("sum", "mean", "max")
        )
        self.padded = nn.EmbeddingBag(7, 3, padding_idx=0)

    def forward(self, ids):
        weighted = self.bags[0](ids, per_sample_weights=ids / 7)
        return (
            sum(bag(ids) for bag in [*self.bags, self.padded])
            + weighted
            + F.one_hot(ids.long(), 7).sum(1)[:, :3]
        )


def unpooled(x):
    maps = torch.stack([x, x.flip(1) / 2, x.sin(), -x / 3], 1)[:, None]
    return F.max_unpool2d(*F.max_pool2d(maps, 2, return_indices=True), 2).sum((1, 2))


def scattered(x):
    places = torch.tensor([0, 0, 2, 2]).expand(x.shape)
    hows = itertools.product(["sum", "mean", "amax", "amin"], [False, True])
    return sum(x.cos().scatter_reduce(1, places, x, how, include_self=on) for how, on in hows)


def sampled(x):
    grid = x.tanh().view(-1, 1, 2, 2)
    return F.grid_sample(x.view(-1, 1, 2, 2), grid, align_corners=True).flatten(1).repeat(1, 2)


OPERATORS = {
    "var_mean": lambda x: x * sum(torch.var_mean(x, 1, keepdim=True)),
    "cdist": lambda x: torch.cdist(x, torch.eye(4)) + torch.cdist(x, torch.eye(4), p=1),
    "median": lambda x: x - x.median(1, keepdim=True).values + x.median(-1).values[:, None] / 2,
    "scatter_reduce": scattered,
    "bucketize": lambda x: x * torch.bucketize(x, torch.tensor([-0.5, 0.0, 0.5])),
    "solve": lambda x: torch.linalg.solve(x[:, None] * x[..., None] + torch.eye(4), x.cos()),
    "rfft": lambda x: (
        torch.fft.irfft(torch.fft.rfft(x) ** 2) + torch.fft.rfft(x, 6, norm="ortho").abs()
    ),
    "fft": lambda x: torch.fft.fft(x).imag + torch.fft.ifft(x).real,
    "unpool": unpooled,
    "grid_sample": sampled,
    "histc": lambda x: x * torch.histc(torch.tensor([0.0, 1, 1, 3]), 4, 0, 3),
    "elu at 0": lambda x: F.elu(x - x.detach()) + x,
}
EQUAL |= {name: (functools.partial(Around, fn), (4,)) for name, fn in OPERATORS.items()}
EQUAL["bags"] = Bags, TOKENS

# Each one's mean and variance, on inputs of -1.
DRAWS = {
    "rsample": (lambda x: torch.distributions.Normal(x, 2 * x.abs()).rsample(), -1, 4),
    "normal_": (lambda x: x * torch.empty_like(x).normal_(3, 2), -3, 4),
    "uniform_": (lambda x: x * torch.empty_like(x).uniform_(1, 7), -4, 3),
    "randint": (lambda x: x * torch.randint(2, 5, x.shape), -3, 2 / 3),
    "randperm": (
        lambda x: x * (torch.randperm(x.shape[1])[:2000] < 1000).repeat(2),
        -1 / 4,
        3 / 16,
    ),
    "rrelu": (nn.RReLU(0.1, 0.7), -0.4, 0.03),
    "gumbel": (lambda x: F.gumbel_softmax(x.view(len(x), -1, 2))[..., 0].repeat(1, 2), 0.5, 1 / 12),
}
