"""The checks of each architecture: forward and backward, eager and compiled."""

import contextlib
import copy
import functools
from collections.abc import Mapping

import torch
import transformers as hf
from conformance.comparison import Wrong
from transformers.models.auto import modeling_auto

import hitorch
from architectures import configurations, inputs

_MOST_PARAMETERS = 40_000_000
_TOLERANCE = 1e-3
_LARGEST_JUMP = 0.1
_PRODUCTS = torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d


def _class_names():
    """For each model type, its bare model, or else the first of its models with a head."""
    tables = (each for name, each in vars(modeling_auto).items() if name.endswith("MAPPING_NAMES"))
    names = {}
    for table in (modeling_auto.MODEL_MAPPING_NAMES, *tables):
        if table is not modeling_auto.CONFIG_MAPPING_NAMES:
            for kind, name in table.items():
                names.setdefault(kind, name if isinstance(name, str) else name[0])
    return dict(sorted(names.items()))


def _tensors(value, path="result"):
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(each, f"{path}.{key}")


def _run(model, arguments, seed=0):
    """The results and the gradients, by name."""
    torch.manual_seed(seed)
    results = dict(_tensors(model(**arguments)))
    roots = [each for each in results.values() if each.requires_grad]
    weights = torch.Generator().manual_seed(0)
    seeds = [torch.randn(each.shape, generator=weights).to(each) for each in roots]
    torch.autograd.backward(roots, seeds)
    grads = {f"{name}.grad": x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: each.detach().cpu() for name, each in (results | grads).items()}


@torch.no_grad()
def _with_lively_weights(model):
    """Under the small default weights, values fade to ties and zeros that rounding decides."""
    for layer in model.modules():
        if isinstance(layer, _PRODUCTS):
            layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
        if isinstance(bias := getattr(layer, "bias", None), torch.nn.Parameter):
            bias.normal_(0, 0.1)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():
            weight.normal_(0, 0.1)
    return model


@torch.no_grad()
def _keep_images_lively(model, arguments):
    """Batch norm has no statistics yet, so through many layers all pixels would come to tie."""

    def rescale(layer, inputs, output):
        if (spread := output.std((-2, -1)).mean()) > 0:
            layer.weight /= spread
            return layer.forward(*inputs)

    used = copy.deepcopy(model)
    for layer in used.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(rescale)
    used(**arguments)
    model.load_state_dict(used.state_dict())


def _built(kind, name):
    cls = getattr(hf, name)
    for config in configurations.candidates(kind):
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                size = sum(each.numel() for each in cls(copy.deepcopy(config)).parameters())
            if size <= _MOST_PARAMETERS:
                torch.manual_seed(0)
                yield _with_lively_weights(cls(config).float().eval())


class _FirstOfTies(torch.overrides.TorchFunctionMode):
    """torch leaves open which of equal values `topk` takes. The device takes the first."""

    def __torch_function__(self, fn, types, args=(), kwargs=None):
        fn = _stable_topk if fn in (torch.topk, torch.Tensor.topk) else fn
        return fn(*args, **kwargs or {})


def _stable_topk(input, k, dim=-1, largest=True, sorted=True):
    ordered = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([each.narrow(dim, 0, k) for each in ordered])


def _reference(model, arguments, seed=0):
    """The CPU's batch norm misreads channels-last tensors with an axis of 1, so it gets none."""

    def densify(layer, inputs, output):
        if output.requires_grad:
            output.register_hook(torch.Tensor.contiguous)

    # Some models keep values from one call to the next.
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.register_forward_pre_hook(lambda layer, inputs: inputs[0].contiguous())
            layer.register_forward_hook(densify)
    with _FirstOfTies():
        return _run(model, arguments, seed)


def _is_usable(found):
    floats = [each for each in found.values() if each.is_floating_point()]
    return any(each.any() for each in floats) and not any(each.isnan().any() for each in floats)


@functools.lru_cache(maxsize=1)
def on_cpu(kind, name):
    """A model, its arguments and its results, or None if no guess runs and repeats on the CPU."""
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    with contextlib.suppress(Exception):
        for model in _built(kind, name):
            for arguments in inputs.candidates(model, kind):
                with contextlib.suppress(Exception):
                    _keep_images_lively(model, arguments)
                    if _is_usable(expected := _reference(model, arguments)):
                        # The device draws other random numbers.
                        is_random = _differences(_reference(model, arguments, seed=1), expected)
                        return None if is_random else (model, arguments, expected)
    return None


def _largest(tensor):
    finite = tensor[tensor.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0


def _differences(actual, expected):
    """By name, each error that is large for its tensor. A gradient may be all rounding error."""
    grads = [_largest(each) for name, each in expected.items() if name.endswith(".grad")]
    found = dict.fromkeys(actual.keys() ^ expected.keys(), torch.inf)
    for name in actual.keys() & expected.keys():
        ours, theirs = actual[name], expected[name]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            found[name] = torch.inf
        elif not theirs.is_floating_point():
            found |= {} if torch.equal(ours, theirs) else {name: torch.inf}
        elif theirs.numel():
            error = (ours - theirs).where(ours != theirs, 0).abs().nan_to_num(torch.inf).max()
            floor = 1e-2 * max(grads) if name.endswith(".grad") else 0
            if error > _TOLERANCE * max(_largest(theirs), floor):
                found[name] = error.item()
    return found


def _converted(arguments, convert):
    return {name: convert(x) if torch.is_tensor(x) else x for name, x in arguments.items()}


def _run_on_device(model, arguments, is_compiled):
    model = copy.deepcopy(model).to("jax")
    model = hitorch.jit(model) if is_compiled else model
    return model, _run(model, _converted(arguments, lambda x: x.to("jax")))


@functools.lru_cache(maxsize=1)
def _on_device(kind, name, is_compiled):
    return _run_on_device(*on_cpu(kind, name)[:2], is_compiled)


def _may_have_jumped(name, actual, expected):
    """A rounding error can carry a value across a kink, as of ReLU, where its gradient jumps."""
    if not (name.endswith(".grad") and name in actual.keys() & expected.keys()):
        return False
    return (actual[name] - expected[name]).norm() <= _LARGEST_JUMP * expected[name].norm()


def _differences_in_float64(kind, name, is_compiled):
    model, arguments, _ = on_cpu(kind, name)
    model = copy.deepcopy(model).double()
    arguments = _converted(arguments, lambda x: x.double() if x.is_floating_point() else x)
    actual = _run_on_device(model, arguments, is_compiled)[1]
    return _differences(actual, _reference(model, arguments))


def _check(kind, name, is_compiled):
    if (reference := on_cpu(kind, name)) is None:
        return 0
    (_, _, expected), (_, actual) = reference, _on_device(kind, name, is_compiled)
    differences = _differences(actual, expected)
    if differences and all(_may_have_jumped(each, actual, expected) for each in differences):
        differences = _differences_in_float64(kind, name, is_compiled)
    if differences:
        worst = max(differences, key=differences.get)
        raise Wrong(f"{len(differences)} tensors differ, {worst} by {differences[worst]:.3g}")
    return len(expected)


def _is_one_program(kind, name):
    """False if `hitorch.jit` left the call to the eager engine. `_check` reports any exception."""
    with contextlib.suppress(Exception):
        return on_cpu(kind, name) and _on_device(kind, name, True)[0].cache_info().compiles
    return False


def all_checks():
    """`{(suite, model type, mode): check}`, as the workers of the conformance sweep take them."""
    checks = {
        "eager": functools.partial(_check, is_compiled=False),
        "compiled": functools.partial(_check, is_compiled=True),
        "whole": _is_one_program,
    }
    return {
        ("transformers", kind, mode): functools.partial(check, kind, name)
        for kind, name in _class_names().items()
        for mode, check in checks.items()
    }
