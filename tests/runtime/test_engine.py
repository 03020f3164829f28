"""What the engines launch and compile, and that deferring changes nothing that a program sees."""

import os
import re
import signal
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.devices import assert_same, rand, run_python
from support.engines import ENGINES, counted, engine
from torch import nn

import hitorch
from hitorch._runtime import compiler, promotion, tape
from hitorch._runtime.programs import TapeProgram
from hitorch._tensor.tensors import buffer_of


def trainer(device, reads=True, dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Embedding(9, 6), nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 9)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(n, length=5):
        tokens = ((torch.arange(length) * (n + 1)) % 9).to(device)
        labels = F.pad(tokens, (0, 1), value=-100)[1:].contiguous()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        return loss.item() if reads else loss.detach()

    return step, model


def trained(device, steps, **options):
    step, model = trainer(device, **options)
    return [step(n) for n in range(steps)], list(model.parameters())


@pytest.mark.parametrize("reads", [True, False])
def test_a_training_step_is_one_launch_from_the_sixth_on(reads):
    with engine("xla"):
        step, model = trainer("jax", reads)
        losses = [step(n) for n in range(5)]
        torch.jax.reset_stats()
        losses += [step(n) for n in range(5, 9)]
        counts = torch.jax.stats()
    assert (counts.launches, counts.compilations, counts.uncompiled) == (4, 0, 0)
    assert list(counts.cuts) == ["a value was read" if reads else "a loop came round"]
    assert_same((losses, list(model.parameters())), trained("cpu", 9, reads=reads))


@pytest.mark.cpu_platform
def test_auto_compiles_nothing_for_changing_shapes():
    with engine("auto"), counted() as counts:
        step, _ = trainer("jax")
        losses = [step(n, length=3 + n) for n in range(6)]
    assert (counts.compilations, counts.launches) == (0, 0)
    assert counts.uncompiled == counts.operators > 0
    step, _ = trainer("cpu")
    assert_same(losses, [step(n, length=3 + n) for n in range(6)])


def test_auto_compiles_what_recurs_and_leaves_it_for_another_shape():
    lengths = [5] * 10 + [4, 5, 5]
    with engine("auto", promoted_after=2):
        step, model = trainer("jax")
        losses = [step(n, length) for n, length in enumerate(lengths[:-1])]
        with counted() as counts:
            losses.append(step(12))
    assert (counts.uncompiled, counts.compilations) == (0, 0)
    step, expected = trainer("cpu")
    assert_same(losses, [step(n, length) for n, length in enumerate(lengths)])
    assert_same(list(model.parameters()), list(expected.parameters()))


def test_the_tape_runs_a_dtype_that_only_the_lowering_takes():
    labels = torch.tensor([0, 2, 2, 1], dtype=torch.int32)
    with engine("auto"):
        counts = torch.histc(labels.to("jax"), 3, 0, 2)
        assert counts.tolist() == torch.histc(labels.float(), 3, 0, 2).tolist()


def test_auto_promotes_large_elementwise_work_by_itself():
    x = rand(1 << 20).to("jax")
    with engine("auto"):
        for _ in range(60):
            with counted() as counts:
                total = ((x * 2 + 1).relu() * x).sum().item()
    assert (counts.launches, counts.uncompiled) == (1, 0)
    assert_same(total, ((x.cpu() * 2 + 1).relu() * x.cpu()).sum().item(), rtol=1e-4, atol=0)


def test_every_engine_draws_the_same_numbers():
    def draws(name):
        with engine(name):
            torch.manual_seed(3)
            x = torch.ones(3, 5, device="jax")
            return [
                torch.rand(7, device="jax"),
                torch.randn(2, 700, device="jax"),
                torch.randint(3, 9, (4,), device="jax"),
                F.dropout(x.t(), 0.3),
                x.clone()[:, ::2].exponential_(),
                torch.randperm(5, device="jax"),
            ]

    for name in ("auto", "stepwise"):
        assert_same(draws(name), draws("xla"), rtol=0, atol=0)


def _loss_of(fn, *tensors):
    return lambda device: (
        inputs := [each.to(device).requires_grad_(each.is_floating_point()) for each in tensors],
        fn(*inputs),
    )


_BAGS = torch.tensor([1, 2, 4, 0, 2]), torch.tensor([0, 2, 2])
WITH_SCRATCH_RESULTS = {
    **{
        f"embedding_bag {mode}": _loss_of(
            lambda w, i, o, mode=mode: F.embedding_bag(i, w, o, mode=mode), rand(5, 3), *_BAGS
        )
        for mode in ("sum", "mean", "max")
    },
    "weighted bags": _loss_of(
        lambda w, i, o, s: F.embedding_bag(i, w, o, mode="sum", per_sample_weights=s),
        rand(5, 3),
        *_BAGS,
        rand(5),
    ),
    "ctc_loss": _loss_of(
        lambda x, y: F.ctc_loss(x.log_softmax(2), y, [5, 4], [2, 1]),
        rand(5, 2, 4),
        torch.tensor([[1, 2], [3, 3]]),
    ),
    "logsigmoid": _loss_of(F.logsigmoid, rand(3, 4)),
    "batch_norm": _loss_of(lambda x: F.batch_norm(x, None, None, training=True), rand(4, 3)),
    "batch_norm in eval": _loss_of(
        lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w), rand(4, 3), rand(3)
    ),
    "layer_norm": _loss_of(lambda x: F.layer_norm(x, [3]), rand(4, 3)),
    "group_norm": _loss_of(lambda x: F.group_norm(x, 2), rand(2, 4, 3)),
    "weight_norm": _loss_of(lambda v, g: torch._weight_norm(v, g, 0), rand(4, 3), rand(4, 1)),
    "max_pool": _loss_of(lambda x: F.max_pool2d(x, 2), rand(1, 2, 4, 4)),
    "multilabel": _loss_of(F.multilabel_margin_loss, rand(1, 4), torch.tensor([[3, 0, -1, 1]])),
    "solve": _loss_of(torch.linalg.solve, rand(3, 3), rand(3, 2, seed=1)),
    "det": _loss_of(torch.linalg.det, rand(3, 3)),
    "attention": _loss_of(
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True),
        rand(1, 2, 3, 4),
        rand(1, 2, 3, 4, seed=1),
    ),
}


@pytest.mark.parametrize("forward, backward", [("auto", "xla"), ("xla", "auto")])
@pytest.mark.parametrize("name", WITH_SCRATCH_RESULTS)
def test_a_backward_pass_may_run_on_another_tier_than_its_forward(name, forward, backward):
    def gradients(inputs, result):
        wanted = [each for each in inputs if each.requires_grad]
        return torch.autograd.grad(result, wanted, rand(*result.shape, seed=9).to(result.device))

    with engine(forward):
        on_device = WITH_SCRATCH_RESULTS[name]("jax")
    with engine(backward):
        assert_same(
            gradients(*on_device),
            gradients(*WITH_SCRATCH_RESULTS[name]("cpu")),
            rtol=1e-4,
            atol=1e-5,
        )


PROVEN_INDICES = {
    "from the host": lambda x: torch.tensor([2, 0]).to(x.device),
    "arange": lambda x: torch.arange(2, device=x.device) + 1,
    "cumulative mask": lambda x: (torch.tensor([1, 1]).to(x.device) > 0).cumsum(0) - 1,
    "argmax": lambda x: x.argmax(0),
    "topk": lambda x: x[:, 0].topk(2).indices.clone(),
    "clamp": lambda x: (x[0] * 9).long().clamp(0, 2),
    "comparison": lambda x: (x[0] > 0).long(),
    "chosen labels": lambda x: torch.tensor([2, 0, 1]).to(x.device)[x.argmin(0)],
}


@pytest.mark.parametrize("name", PROVEN_INDICES)
def test_an_index_whose_range_is_known_cuts_nothing(name):
    def program(device):
        x = rand(3, 2).to(device) * 2
        return x.index_select(0, PROVEN_INDICES[name](x))

    with engine("xla"), counted() as counts:
        result = program("jax")
    assert (counts.launches, counts.cuts) == (0, {})
    assert_same(result, program("cpu"))


BAD_INDICES = {
    "from the host": lambda x: torch.tensor([2, 0]).to(x.device),
    "negative": lambda x: torch.tensor([-1]).to(x.device),
    "arange": lambda x: torch.arange(2, device=x.device) + 1,
    "argmax of a longer dimension": lambda x: (x * 0 + torch.eye(3)[2].to(x.device)).argmax(1),
    "clamp": lambda x: (x[0] * 0 + 9).long().clamp(0, 2),
    "part of a clamp overwritten": lambda x: (i := x[0].long().clamp(0, 1), i[1:].fill_(5))[0],
    "computed": lambda x: (x[0] * 0).long() + 2,
}


@pytest.mark.parametrize("name, device", [*((each, "jax") for each in ENGINES), ("auto", "jax:1")])
@pytest.mark.parametrize("index", BAD_INDICES)
def test_a_bad_index_raises_at_its_operator_and_changes_nothing(index, name, device):
    with engine(name):
        x = rand(2, 3).to(device) * 2
        rows = BAD_INDICES[index](x)
        with pytest.raises(IndexError):
            x.index_copy_(0, torch.cat([rows * 0, rows]), x.new_ones(2 * len(rows), 3))
        with pytest.raises(IndexError):
            F.embedding(rows, x)
        assert_same(x, rand(2, 3) * 2)


@pytest.mark.parametrize("name", ENGINES)
def test_what_cannot_fit_is_refused_at_its_operator(name):
    with engine(name):
        x = torch.ones(1, device="jax")
        with pytest.raises(torch.OutOfMemoryError, match="jax out of memory"):
            x.expand(1 << 46) + 1
        assert x.item() == 1


def test_a_deferred_failure_loses_only_what_depends_on_it(monkeypatch):
    launch = TapeProgram.__call__

    def failing(program, arrays, extras):
        if any(each.shape == (3, 7) for each in arrays):
            raise torch.OutOfMemoryError("jax out of memory.")
        return launch(program, arrays, extras)

    with engine("xla"):
        weight = rand(7).to("jax").mul_(2)
        gradient = rand(3, 7).to("jax").sum(0)
        weight.mul_(0.5).add_(gradient)
        unrelated = torch.ones(2, device="jax")
        monkeypatch.setattr(TapeProgram, "__call__", failing)
        with pytest.raises(torch.OutOfMemoryError) as raised:
            weight.cpu()
        monkeypatch.undo()
        assert "aten.sum" in raised.value.__notes__[0]
        assert_same((weight, unrelated), (rand(7) * 2, torch.ones(2)))
        for use in (gradient.cpu, gradient.exp):
            with pytest.raises(RuntimeError, match="deferred operator that failed"):
                use()


def _at_each_line_of_the_engine(action):
    """A tracing function that calls `action` wherever a signal handler could run."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith("tape.py"):
            return None
        if event == "line" and frame.f_code.co_name in ("record", "_take", "_update"):
            action()
        return trace

    return trace


def _traced(action, fn):
    previous = sys.gettrace()
    sys.settrace(_at_each_line_of_the_engine(action))
    try:
        return fn()
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("does", ["raises", "reads", "computes"])
def test_recording_survives_a_handler_at_any_line(does):
    with engine("xla"):
        for line in range(200):
            x, y, lines = rand(3).to("jax") * 2, rand(3, seed=1).to("jax"), iter(range(200))

            def handler(x=x, y=y, lines=lines, line=line):
                if next(lines) == line:
                    if does == "raises":
                        raise KeyboardInterrupt
                    seen = (x if does == "reads" else x * 1).cpu()
                    assert any(torch.allclose(seen, rand(3) * 2 + n * y.cpu()) for n in (0, 1))

            try:
                _traced(handler, lambda x=x, y=y: x.add_(y))
                added = [1]
            except KeyboardInterrupt:
                added = [0, 1]
            result = (x * 3).cpu()
            assert any(torch.allclose(result, (rand(3) * 2 + n * y.cpu()) * 3) for n in added)
            if next(lines) <= line:
                break
    assert 10 < line < 199


def test_an_interrupted_compilation_loses_nothing(monkeypatch, request):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)
        raise AssertionError("the signal was held back")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    with engine("xla"):
        x = rand(3).to("jax").mul_(2).add_(1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(tape, "compile_steps", interrupt)
            x.cpu()
        assert_same(x.sub_(1), rand(3) * 2 + 1 - 1)


@pytest.mark.parametrize("name", ENGINES)
def test_threads_share_an_engine(name):
    def work(n):
        for _ in range(20):
            table[n].add_(1)
            totals[n] = (table[n] * 2).sum().item()

    with engine(name, promoted_after=2):
        table, totals = torch.zeros(3, 4, device="jax"), {}
        threads = [threading.Thread(target=work, args=[n]) for n in range(3)]
        for method in ("start", "join"):
            for thread in threads:
                getattr(thread, method)()
    assert totals == dict.fromkeys(range(3), 160.0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["auto", "xla"])
@pytest.mark.cpu_platform
def test_a_forked_child_sees_what_was_pending(name):
    with engine(name):
        x = torch.arange(3.0, device="jax") * 2
        if not (child := os.fork()):
            os._exit(0 if (x + 1).tolist() == [1, 3, 5] else 1)
        assert os.waitpid(child, 0)[1] == 0


def test_a_loop_that_reads_nothing_keeps_no_old_batches(monkeypatch):
    monkeypatch.setattr(tape, "_MOST_PINNED_BYTES", 4096)
    with engine("xla"), counted() as counts:
        total, arrays = torch.zeros((), device="jax"), []
        for n in range(40):
            batch = torch.full((256,), float(n)).to("jax")
            arrays.append(weakref.ref(buffer_of(batch).read()))
            total += batch.sum()
            assert sum(each() is not None for each in arrays) <= 8
    assert list(counts.cuts) == ["the tape held too much memory"]
    assert total.item() == 256 * sum(range(40))


def test_a_loop_that_reads_nothing_is_compiled():
    with engine("xla"):
        x = torch.zeros(2).to("jax")
        for n in range(8):
            torch.jax.reset_stats()
            for _ in range(256):
                x = x + n
        counts = torch.jax.stats()
    assert 0 < counts.launches <= 2
    assert x.tolist() == [256 * 28] * 2


def test_stats_name_the_line_of_a_cut():
    with engine("xla"), counted() as counts:
        x = torch.ones(3, device="jax") * 2
        x[x.long() - 1].tolist()
        line = sys._getframe().f_lineno - 1
    here = {f"{__file__}:{line}": 1}
    assert counts.cuts == {"aten.index.Tensor checks its arguments": here, "a value was read": here}
    assert counts.operators == 5


def test_a_program_that_keeps_compiling_is_warned_once(monkeypatch):
    monkeypatch.setattr(promotion._History, "has_warned", False)
    with engine("xla"), pytest.warns(hitorch.RecompilationWarning) as caught:
        for length in range(3, 14):
            x = torch.ones(length, 13).to("jax")
            for _ in range(8):
                x = x.neg()
            x.cpu()
    [warning] = caught
    assert warning.filename == __file__
    assert re.search(r"aten.neg.default with \[10, 13\].*Pad", str(warning.message), re.DOTALL)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_on_a_terminal_only(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    printed = ""
    with compiler.compiling("a step"):
        for _ in range(1000 if is_terminal else 5):
            time.sleep(0.01)
            if printed := capsys.readouterr().err:
                break
    assert ("compiling a step" in printed) == is_terminal


def test_the_environment_chooses_the_engine():
    program = """
        import os, torch, hitorch
        for name in ("", " XLA ", "eager"):
            os.environ["HITORCH_ENGINE"] = name
            hitorch._runtime.engine.ENGINE.choose(None)
            torch.jax.reset_stats()
            try:
                torch.ones(2, device="jax").tolist()
                print(torch.jax.stats().launches)
            except ValueError as error:
                print(error)
    """
    refusal = "HITORCH_ENGINE is 'eager'; set it to one of auto, xla, stepwise."
    assert run_python(program, JAX_PLATFORMS="cpu").splitlines() == ["0", "1", refusal]
    with pytest.raises(ValueError, match="auto, xla, stepwise"), hitorch.engine("fast"):
        pass


@pytest.mark.parametrize(
    "draw", [torch.randn_like, torch.nn.functional.dropout], ids=["randn", "dropout"]
)
def test_a_new_random_operator_after_something_was_compiled(draw):
    def drawn(name):
        with engine(name, promoted_after=1):
            x = torch.ones(64, device="jax")
            for _ in range(3):
                (x * 2).sum().item()
            torch.manual_seed(0)
            return draw(x).cpu()

    assert_same(drawn("auto"), drawn("xla"))
