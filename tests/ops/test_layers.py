import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support.devices import (
    assert_matches_cpu,
    assert_raises_like_cpu,
    count_compilations,
    ramp,
    rand,
)
from torch import nn
from torch.nn.utils import rnn

import hitorch

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
NAN, INF = torch.nan, torch.inf


def with_gradients(fn, *tensors):
    """A program that gives the results of `fn`, and the gradients of the first."""

    def program(device):
        placed = [t.to(device, copy=True).requires_grad_(t.is_floating_point()) for t in tensors]
        results = fn(*placed)
        first = results[0] if isinstance(results, tuple) else results
        weights = rand(*first.shape, seed=9).to(first)
        return results, torch.autograd.grad(first, [t for t in placed if t.requires_grad], weights)

    return program


@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_double_backward(transposed):
    def penalty(x, weight):
        convolve = F.conv_transpose2d if transposed else F.conv2d
        y = convolve(x, weight, stride=2, padding=1, dilation=(1, 2), groups=2)
        grads = torch.autograd.grad((y * y).mean(), (x, weight), create_graph=True)
        return torch.cat([each.flatten() for each in grads])

    assert_matches_cpu(with_gradients(penalty, rand(2, 4, 5, 6), rand(4, 2, 2, 3)), **CLOSE)


def test_output_padding_beyond_the_stride():
    def layer(x, weight):
        return F.conv_transpose1d(x, weight, padding=4, output_padding=2, dilation=3)

    assert_matches_cpu(with_gradients(layer, rand(2, 2, 6), rand(2, 3, 2)), **CLOSE)


@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(4, 2, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Upsample(7)],
    ids=lambda layer: type(layer).__name__,
)
def test_channels_last_is_kept_and_empty_batches_pass(layer):
    def program(device):
        placed = copy.deepcopy(layer).to(device)
        y = placed(rand(2, 4, 5, 5).to(device, memory_format=torch.channels_last))
        empty = placed(rand(0, 4, 5, 5).to(device).requires_grad_())
        empty.sum().backward()
        return y, y.stride(), empty, list(placed.buffers()), [p.grad for p in placed.parameters()]

    assert_matches_cpu(program, **CLOSE)


@hitorch.engine("stepwise")
def test_cumulative_batch_norm_compiles_once():
    def program(device):
        layer, x = nn.BatchNorm1d(3, momentum=None).to(device), (rand(6, 3) + 100).to(device)
        for _ in range(2):
            layer(x)
        with count_compilations() as compiled:
            layer(x)
        return len(compiled), list(layer.buffers()), layer.eval()(x)

    assert_matches_cpu(program, **CLOSE)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, weight: F.layer_norm(x, [4], weight),
        lambda x, weight: F.group_norm(x, 2, weight, weight),
        lambda x, weight: F.batch_norm(x, None, None, weight, training=True),
    ],
)
def test_bfloat16_input_with_float32_parameters(norm):
    assert_matches_cpu(
        with_gradients(norm, rand(3, 4, 4).bfloat16(), rand(4)), atol=2e-2, rtol=2e-2
    )


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        lambda x: F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
        lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    ],
)
def test_pooling_ties_and_non_finite_values(pool):
    x = torch.tensor([[-INF, -INF, 1, 1, 0], [-INF, -INF, 1, 0, 0], [2, 2, 0, 0, NAN], [NAN] * 5])
    assert_matches_cpu(with_gradients(pool, x[None, None]))


def test_ignored_targets_hide_infinite_inputs():
    x = torch.tensor([[-INF, -INF], [-1.0, -INF]])
    assert_matches_cpu(with_gradients(F.nll_loss, x, torch.tensor([-100, 0])))
    assert_matches_cpu(with_gradients(F.nll_loss, x, torch.tensor([-100, -100])))


@pytest.mark.parametrize(
    ("loss", "x", "target"),
    [
        (F.cross_entropy, rand(2, 3), [0, 3]),
        (F.cross_entropy, rand(1, 3, 2), [[0, -1]]),
        (F.multi_margin_loss, rand(2, 3), [0, 3]),
        (F.multilabel_margin_loss, rand(1, 2), [[2, -1]]),
        (F.binary_cross_entropy, torch.tensor([1.5]), [1.0]),
        (F.binary_cross_entropy, torch.tensor([0.5]), [2.0]),
        (lambda x, at: F.max_unpool1d(x, at, 2), rand(1, 2), [[0, 4]]),
        (lambda x, target: F.ctc_loss(x, target, [5], [1]), rand(4, 1, 3), [[1]]),
        (lambda x, target: F.ctc_loss(x, target, [4], [2]), rand(4, 1, 3), [[1]]),
    ],
)
def test_values_out_of_range(loss, x, target):
    assert_raises_like_cpu(lambda device: loss(x.to(device), torch.tensor(target).to(device)).cpu())


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_with_repeated_empty_and_impossible_targets(zero_infinity):
    def loss(log_probs, targets):
        lengths = [5, 2, 4, 0, 5], [3, 2, 0, 0, 6]
        return F.ctc_loss(log_probs, targets, *lengths, 1, "none", zero_infinity)

    targets = torch.tensor([2, 2, 0, 3, 3, 0, 2, 0, 2, 0, 2])
    assert_matches_cpu(with_gradients(loss, rand(5, 5, 4).log_softmax(2), targets), **CLOSE)


@hitorch.engine("stepwise")
def test_ctc_compiles_nothing_for_new_lengths():
    x, targets = rand(5, 2, 4).to("jax"), torch.tensor([[1, 2], [3, 1]], device="jax")
    F.ctc_loss(x, targets, [5, 4], [2, 1])
    with count_compilations() as compiled:
        F.ctc_loss(x, targets, [3, 5], [1, 1])
    assert not compiled


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {"proj_size": 2}), (nn.GRU, {"bidirectional": True})]
)
def test_packed_sequences(kind, options):
    def program(device):
        layer, x = kind(2, 3, **options).to(device), rand(3, 2, 2).to(device).requires_grad_()
        packed, state = layer(rnn.pack_padded_sequence(x, [1, 3], enforce_sorted=False))
        padded, lengths = rnn.pad_packed_sequence(packed)
        return padded, lengths, state, torch.autograd.grad(padded.sum(), [x, *layer.parameters()])

    assert_matches_cpu(program, **CLOSE)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"bidirectional": True}),
        (nn.GRU, {"batch_first": True}),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                (nn.LSTM, {"num_layers": 2, "bias": False, "batch_first": True}),
                (nn.GRU, {"num_layers": 2, "bidirectional": True}),
                (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
                (nn.RNN, {"num_layers": 3}),
                (nn.LSTM, {"proj_size": 2}),
            ]
        ),
    ],
)
@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.full)])
def test_recurrent_layers_as_loops(kind, options, order):
    def program(device):
        layer = kind(2, 3, **options).double().to(device)
        x = rand(5, 5, 2).double().to(device).requires_grad_()
        leaves = [x, *layer.parameters()]
        # The second call starts from a state that depends on the same weights.
        outputs, state = layer(x.flip(0), layer(x)[1])
        results = [outputs.mul_(2), *(state if kind is nn.LSTM else [state])]
        for remaining in reversed(range(order)):
            total = sum(each.sin().sum() for each in results)
            results = torch.autograd.grad(total, leaves, create_graph=remaining > 0)
        return outputs, outputs.stride(), state, results

    assert_matches_cpu(program)


def test_a_compiled_recurrent_layer_does_not_grow_with_its_steps():
    layer = nn.LSTM(2, 3, 2, dropout=0.5).to("jax")
    gradient = hitorch.jit(lambda x: torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0))
    short, long = (gradient.lower(rand(steps, 1, 2).to("jax")).as_text() for steps in (8, 64))
    assert long.count("dot_general") == short.count("dot_general") > 0


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((7, 6), {"stride": 2, "padding": 1}),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                ((7, 8), {"stride": (1, 3), "dilation": (2, 1), "padding": (4, 0)}),
                ((3, 3), {}),
                ((9,), {"stride": 4, "padding": 2}),
                ((4, 5, 3), {"padding": 1}),
            ]
        ),
    ],
)
@pytest.mark.parametrize("kind", ["conv", "conv_transpose"])
@pytest.mark.parametrize("channels", [128, pytest.param(8, marks=pytest.mark.full)])
def test_depthwise_convolutions(channels, kind, shape, options):
    convolve = functools.partial(getattr(F, f"{kind}{len(shape)}d"), groups=channels, **options)
    inputs = rand(2, channels, *shape), rand(channels, 1, *[3] * len(shape), seed=1)
    assert_matches_cpu(with_gradients(convolve, *inputs), **CLOSE)


def test_large_softmaxes_with_special_values():
    """From some size on, XLA's CPU backend gives sums of exponentials to a library."""
    x = rand(6, 4096) * 30
    x[0, 1:], x[1], x[2, 5], x[3, 7], x[4, :9] = -torch.inf, -torch.inf, torch.nan, torch.inf, -1e30
    assert_matches_cpu(lambda device: x.to(device).log_softmax(1))


@pytest.mark.parametrize(
    ("reduction", "weight"),
    [("mean", None), pytest.param("none", rand(1024).abs(), marks=pytest.mark.full)],
)
def test_cross_entropy_over_many_classes(reduction, weight):
    def program(device, labels=(1023, -100, 0, 7)):
        x, target = rand(4, 1024).to(device).requires_grad_(), torch.tensor(labels).to(device)
        logits, placed = x * 3, None if weight is None else weight.to(device)
        loss = F.cross_entropy(logits, target, placed, reduction=reduction)
        logits.detach().zero_()
        (grad,) = torch.autograd.grad(loss.square().sum(), x, create_graph=True)
        return loss, grad, torch.autograd.grad(grad.square().sum(), x)

    assert_matches_cpu(program, **CLOSE)
    assert_raises_like_cpu(lambda device: program(device, (1024, 0, 0, 0)))


def test_normalization_of_huge_values():
    def program(device):
        x = (rand(2, 4, 8) * 1e30).to(device)
        running = torch.zeros(4, device=device), torch.ones(4, device=device)
        by_batch = F.batch_norm(x, *running, training=True)
        return F.layer_norm(x, [8]), F.group_norm(x, 2), F.instance_norm(x), by_batch, running

    assert_matches_cpu(program, **CLOSE)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_in_forward_mode(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its LSTM has no such mode

    def program(device):
        layer, x = kind(2, 3).to(device), rand(2, 2, 2).to(device)

        def from_bias(bias):
            return torch.func.functional_call(layer, {"bias_hh_l0": bias}, x)

        bias, gradient = layer.bias_hh_l0.detach(), torch.func.grad(lambda x: layer(x)[0].sum())
        calls = (layer, x), (from_bias, bias), (gradient, x)
        return [torch.func.jvp(fn, (at,), (at.flip(0),)) for fn, at in calls]

    assert_matches_cpu(program, **CLOSE)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.interpolate(x.long(), scale_factor=0.5, mode="bilinear"),
        lambda x: F.adaptive_avg_pool2d(x.long(), 2),
        lambda x: F.avg_pool2d(x.cfloat(), 2),
        lambda x: F.conv2d(x.bool(), x[..., :3, :3].bool()),
        lambda x: F.conv2d(x, x[..., :3, :3].double()),
        lambda x: F.hardswish(x.long()),
        lambda x: F.huber_loss(x.long(), x.long()),
        lambda x: x.bool().topk(2),
        lambda x: x.masked_scatter(x.byte(), x),
        lambda x: torch.gather(x, 0, x.long() * 0, out=x.double()),
        lambda x: torch.cdist(x.half(), x.half(), p=1),
        lambda x: torch.multinomial(x[0, 0], 0),
    ],
)
def test_large_tensors_are_refused_like_small_ones(fn):
    assert_raises_like_cpu(lambda device: fn(torch.ones(1, 1, 300, 300).to(device)))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_resizing_bytes(mode, antialias):
    image = (ramp(1, 3, 9, 7) * 37 % 256).byte()
    assert_matches_cpu(
        lambda device: F.interpolate(image.to(device), (4, 10), mode=mode, antialias=antialias)
    )


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_grid_sample_at_the_edges(padding_mode):
    def sample(x, grid):
        return F.grid_sample(x, grid, padding_mode=padding_mode, align_corners=True)

    points = torch.tensor([-3.5, -1, 0, 1, 1.25, 3])
    grid = torch.cartesian_prod(points, points)[None, None]
    assert_matches_cpu(with_gradients(sample, rand(1, 2, 3, 5), grid), **CLOSE)


def test_weight_norm():
    def program(device):
        layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=2).to(device)
        return layer.weight, torch.autograd.grad(layer.weight.sum(), [*layer.parameters()][1:])

    assert_matches_cpu(program, **CLOSE)


def test_normalizing_constant_rows():
    x = rand(6, 1).expand(6, 77) * 10
    assert_matches_cpu(lambda device: F.layer_norm(x.to(device), [77], eps=1e-12))


def test_max_pool_gradient_as_a_tpu_computes_it(monkeypatch):
    def pool(x):
        return F.max_pool2d(x, (3, 2), (2, 3), 1, (1, 2), ceil_mode=True)

    monkeypatch.setattr("hitorch._compat.jax_runtime.default_platform", lambda: "tpu")
    assert_matches_cpu(with_gradients(pool, rand(2, 3, 8, 11).round()))


@pytest.mark.parametrize(
    ("mode", "antialias", "factor"),
    [("bicubic", True, (0.3, 1.05)), ("bicubic", False, 1.05), ("bilinear", False, (0.2, 7))],
)
def test_interpolation_by_fractional_factors(mode, antialias, factor):
    def resize(x):
        return F.interpolate(x, scale_factor=factor, mode=mode, antialias=antialias)

    assert_matches_cpu(with_gradients(resize, rand(1, 2, 13, 6)), **CLOSE)


def test_lazy_module_moves_before_its_first_call():
    layer = nn.LazyBatchNorm1d().to("jax").double()
    assert layer(rand(4, 3).to("jax", torch.float64)).shape == (4, 3)
    assert layer.weight.device.type == layer.running_mean.device.type == "jax"


def test_grid_sample_at_non_finite_points():
    x, grid = rand(1, 1, 3, 3), torch.tensor([[[[NAN, 0], [INF, 0], [0.5, 0]]]])
    assert_matches_cpu(
        lambda device: F.grid_sample(x.to(device), grid.to(device), "bilinear", "reflection", False)
    )


def test_batch_norm_update_stats():
    def program(device):
        running = rand(2, 3).to(device)
        return torch.batch_norm_update_stats(rand(4, 3).to(device), *running, 0.3), running

    assert_matches_cpu(program)


def test_multilabel_margin_loss_of_one_row_is_a_scalar():
    def loss(x, target):
        return F.multilabel_margin_loss(x, target, reduction="none")

    assert_matches_cpu(with_gradients(loss, rand(4), torch.tensor([1, 1, -1, 3])))


def test_evaluation_without_statistics_raises_where_the_cpu_crashes():
    with pytest.raises(RuntimeError, match="running statistics"):
        torch.native_batch_norm(rand(2, 2).to("jax"), None, None, None, None, False, 0.1, 1e-5)


@pytest.mark.parametrize(
    "fn, shape, window, options",
    [
        (F.conv1d, (2, 3, 9), (4,), {"stride": 2, "padding": 3}),
        (F.conv2d, (2, 3, 7, 6), (3, 2), {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}),
        (F.conv2d, (1, 3, 8, 8), (1, 1), {"stride": 3}),
        (F.conv3d, (2, 3, 4, 3, 5), (2, 3, 2), {"stride": (1, 2, 2), "padding": 1}),
    ],
)
def test_convolutions_with_more_channels_than_positions(fn, shape, window, options):
    x, weight, bias = rand(*shape), rand(32, 3, *window, seed=1), rand(32, seed=2)
    assert_matches_cpu(lambda device: fn(*(t.to(device) for t in (x, weight, bias)), **options))


def test_max_pooling_gives_the_first_of_two_zeros():
    x = torch.tensor([[[-1.0, -0.0, -1.0, 0.0], [0.0, -1.0, -0.0, -1.0]]])
    assert_matches_cpu(lambda device: F.max_pool2d(x.to(device), 2).signbit())
