"""What people do to models."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from examples import warned
from safeloader import BatchAxisError, SafeDataLoader, guard

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

GOOD, BAD = torch.randn(2, 8, 9, 9), torch.randn(8, 9, 9)

KEEPS_LAYERS_WHOLE = torch.__version__ < "2.10"


def needs_traced_layers(needed=True):
    if needed and KEEPS_LAYERS_WHOLE:
        pytest.skip("this compiler does not trace into torch's own layers")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 3))

    def forward(self, x):
        return self.body(x) * 2


@pytest.fixture
def model():
    torch.compiler.reset()
    guard(model := Model())
    return model


def is_guarded(model):
    try:
        model(BAD)
    except BatchAxisError:
        return True
    return False


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "save": saved,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, GOOD),
    "fx": lambda model: torch.fx.symbolic_trace(copy.deepcopy(model)),
    "export": lambda model: torch.export.export(model, (GOOD,)).module(),
    "strict export": lambda model: torch.export.export(model, (GOOD,), strict=True).module(),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_works_and_the_original_stays_guarded(name, model):
    with warned():
        duplicate = COPIES[name](model)
    assert is_guarded(model)
    assert torch.equal(duplicate(GOOD), model(GOOD))
    assert "export" in name or name == "trace" or not is_guarded(duplicate)  # those refuse another rank


def test_a_pickle_does_not_need_this_package(model):
    assert b"safeloader" not in pickle.dumps(model)
    assert list(model.state_dict()) == list(Model().state_dict())


def test_a_model_that_is_already_scripted():
    guard(scripted := torch.jit.script(plain := Model()))
    guard(outer := nn.Sequential(scripted))
    assert torch.equal(outer(GOOD), plain(GOOD))
    assert torch.equal(scripted(GOOD), plain(GOOD))
    torch.jit.save(copy.deepcopy(scripted), io.BytesIO())


@pytest.mark.parametrize("name", ["deepcopy", "pickle"])
def test_a_copy_compiles_with_its_own_weights(name, model):
    duplicate = COPIES[name](model).requires_grad_(False)
    duplicate.body[2].weight.zero_()
    assert torch.equal(torch.compile(duplicate, fullgraph=True, backend="eager")(GOOD), duplicate(GOOD))


def test_symbolic_tracing(model):
    assert torch.equal(torch.fx.symbolic_trace(model)(GOOD), model(GOOD))


def counting(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph


@pytest.mark.parametrize("in_place", [False, True])
def test_compiling_makes_one_graph_and_says_what_is_not_checked(in_place, model):
    needs_traced_layers(in_place)
    graphs = []
    options = {"fullgraph": True, "backend": counting(graphs)}
    compiled = (model.compile(**options) or model) if in_place else torch.compile(model, **options)
    with warned() as findings:
        outputs = [compiled(GOOD) for _ in range(3)]
    assert len(graphs) == 1
    assert [finding.check for finding in findings] == ["not-checked"]
    assert torch.equal(outputs[-1], copy.deepcopy(model)(GOOD))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("make", [Model, lambda: nn.Conv2d(8, 2, 3), lambda: Model().body])
def test_a_compiled_model_still_catches_an_unbatched_batch(make, backend):
    needs_traced_layers(backend == "eager")
    torch.compiler.reset()
    guard(model := make())
    with warned():
        assert is_guarded(torch.compile(model, fullgraph=True, backend=backend))


def test_a_compiled_training_step(model):
    step = torch.compile(lambda x: model(x).sum(), fullgraph=True, backend="aot_eager")
    with warned():
        step(GOOD).backward()
        assert is_guarded(step)


def test_identical_blocks_share_one_compilation():
    needs_traced_layers()
    torch.compiler.reset()
    graphs = []
    guard(model := nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU()) for _ in range(12))))
    backend = counting(graphs)
    blocks = [torch.compile(block, fullgraph=True, backend=backend) for block in model]
    with warned():
        for block in blocks:
            block(GOOD)
    assert len(graphs) == 1


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_contexts(context, model):
    with context():
        assert is_guarded(model)
        assert torch.equal(model(GOOD), copy.deepcopy(model)(GOOD))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))

        def forward(self, x):
            return checkpoint(self.block, x.transpose(1, 2).requires_grad_(), use_reentrant=reentrant)

    def gradients(model):
        torch.manual_seed(1)
        for batch in SafeDataLoader(torch.randn(12, 4, 5), 3):
            model(batch).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    plain = Checkpointed()
    guard(guarded := copy.deepcopy(plain))
    torch.testing.assert_close(gradients(guarded), gradients(plain))


def test_ctrl_c_leaves_nothing_switched_on(model):
    def interrupt(module, inputs):
        raise KeyboardInterrupt

    hook = model.body[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(GOOD)
    hook.remove()
    assert torch.equal(copy.deepcopy(model)(BAD), model.body[2].forward(model.body[0].forward(BAD).relu()) * 2)
    assert is_guarded(model)
    assert torch._C._len_torch_dispatch_stack() == 0
    assert not model.body[1]._forward_pre_hooks


def test_a_model_that_is_entered_below_its_root(model):
    assert is_guarded(model.body)
    assert is_guarded(model.forward)


class Learner(nn.Linear):
    """It hands out its weights as a meta-learner does, or as groups for an optimizer."""

    def __init__(self, hand_out):
        super().__init__(8, 3)
        self.hand_out = hand_out

    def parameters(self):
        return self.hand_out([self.weight, self.bias])

    def buffers(self):
        return []


@pytest.mark.parametrize("is_a_part", [False, True])
@pytest.mark.parametrize("hand_out", [list, nn.ParameterList, lambda weights: [{"params": weights}]])
def test_a_model_that_overrides_parameters(hand_out, is_a_part):
    learner = Learner(hand_out)
    model = nn.Sequential(learner) if is_a_part else learner
    handle = guard(model)
    optimizer = torch.optim.SGD(learner.parameters(), 0.1)
    for x in SafeDataLoader(torch.rand(24, 8), 4):
        model(x).sum().backward()
        optimizer.step()
    assert handle.findings == []
    with pytest.raises(BatchAxisError):
        model(next(iter(SafeDataLoader(torch.rand(8), 8))))


def test_the_handle(model):
    first = guard(model)
    with guard(model, ignore="batch-as-time") as second:
        assert is_guarded(model)
    assert not is_guarded(model)
    assert (len(first.findings), len(second.findings)) == (0, 1)
    with pytest.raises(TypeError, match=r"not `model = guard\(model\)`"):
        second(GOOD)


@pytest.mark.parametrize("options", [{"mode": "off"}, {"ignore": "batch-as-channels"}])
def test_switching_it_off(options, model):
    guard(model, **options)
    assert not is_guarded(model)


@pytest.mark.parametrize("option", ["ignore", "enforce"])
def test_an_id_of_the_loaders_is_refused(option):
    with pytest.raises(ValueError, match=f"pass {option}='non-finite' to the loader"):
        guard(Model(), **{option: "non-finite"})


def test_neither_batch_nor_model_is_kept_alive():
    guard(model := Model())
    batch = next(iter(SafeDataLoader(torch.randn(4, 8, 9, 9), 2)))
    gc.disable()
    try:
        model(batch)
        references = [weakref.ref(batch.untyped_storage()), weakref.ref(model)]
        del batch, model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_fault_in_the_tracker_does_not_reach_the_user(model, monkeypatch):
    monkeypatch.setattr("safeloader._guard.axis.flow.rule_for", lambda function: 1 / 0)
    monkeypatch.delenv("SAFELOADER_DEBUG")
    with warned() as findings:
        assert torch.equal(model(GOOD), copy.deepcopy(model)(GOOD))
    assert [finding.check for finding in findings] == ["not-checked"]
