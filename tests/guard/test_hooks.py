"""The guard is a pair of ordinary hooks, and lives beside whatever else a program does to its modules."""

import concurrent.futures
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from examples import Net, warned
from safeloader import BatchAxisError, SafeDataLoader, guard

B = 6


def state(model):
    return [
        (name, dict(value), dict(getattr(value, "__dict__", {}))) if isinstance(value, dict) else name
        for module in model.modules()
        for name, value in vars(module).items()
    ]


@pytest.mark.parametrize("shape", [(2, B, 7, 7), (B, 7, 7)])
def test_remove_leaves_no_trace(shape):
    model = nn.Sequential(nn.Sequential(nn.Conv2d(B, 2, 3), nn.ReLU()))
    model[0].register_forward_pre_hook(lambda *_: None)
    before = state(model)
    with guard(model, mode="warn"), warned():
        assert model._forward_pre_hooks and model._compiled_call_impl is None
        model(torch.rand(shape))
    assert state(model) == before


def test_compiling_in_place_keeps_the_guard():
    guard(conv := nn.Conv2d(B, 2, 3))
    conv.compile(backend="eager")
    with warned(), pytest.raises(BatchAxisError):
        conv(torch.rand(B, 8, 8))


def doubled(module, inputs):
    return (inputs[0] * 2,)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_users_hooks_alone(duplicate):
    guard(model := nn.Linear(3, 3))
    model.register_forward_pre_hook(doubled)
    twin = duplicate(model)
    assert list(twin._forward_pre_hooks.values()) == [doubled]
    assert not (twin._forward_hooks or twin._forward_pre_hooks_with_kwargs or twin._forward_hooks_always_called)


def test_a_class_that_copies_itself():
    guard(model := nn.utils.parametrizations.weight_norm(nn.Conv2d(B, 2, 3)))
    assert copy.deepcopy(model)(torch.rand(B, 7, 7)).shape == (2, 5, 5)


def time_major(module, inputs):
    return (inputs[0].transpose(0, 1),)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("way", ["hook before", "hook after", "patch"])
def test_a_layer_is_judged_after_its_own_hooks(way, nested):
    rnn = nn.LSTM(4, 8)
    model = nn.Sequential(rnn) if nested else rnn
    if way == "hook before":
        rnn.register_forward_pre_hook(time_major)
    handle = guard(model, batch_size=B)
    if way == "hook after":
        rnn.register_forward_pre_hook(time_major)
    if way == "patch":
        rnn.forward = lambda x, stock=rnn.forward: stock(x.transpose(0, 1))
    for _ in range(2):
        model(torch.rand(B, 9, 4))
    assert handle.findings == []


def test_a_hook_that_misplaces_the_batch_is_seen():
    guard(model := nn.Sequential(nn.LSTM(4, 8, batch_first=True)), batch_size=B)
    model[0].register_forward_pre_hook(time_major)
    with pytest.raises(BatchAxisError, match="time steps"):
        model(torch.rand(B, 9, 4))


def test_the_fused_transformer_kernel_stays_on_and_is_judged():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = Net(lambda m, x: m.layer(x), layer=layer).eval()
    x = torch.rand(B, 9, 4)
    with torch.no_grad():
        expected = model(x)
        guard(model, batch_size=B)
        for _ in range(3):
            with torch.profiler.profile() as profile:
                assert torch.equal(model(x), expected)
            assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}
        guard(model, batch_size=B)
        with pytest.raises(BatchAxisError, match="time steps"):
            model(x.transpose(0, 1))


def replicate(module):
    replica = module._replicate_for_data_parallel()
    replica._modules.update({name: replicate(child) for name, child in module._modules.items()})
    for name, value in module._parameters.items():
        setattr(replica, name, value + 1)
    return replica


class TwoDevices(nn.Module):
    """`DataParallel`, with a copy of each share where it would move one."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return torch.cat(list(pool.map(lambda part: replicate(self.module)(part.clone()), x.chunk(2))))


@pytest.mark.parametrize("on_the_wrapper", [False, True])
@pytest.mark.parametrize("wrong", [False, True])
def test_replicas(wrong, on_the_wrapper):
    model = TwoDevices(Net(lambda m, x: m.head(x.movedim(0, -1) if wrong else x), head=nn.Linear(B if wrong else 4, 2)))
    plain = copy.deepcopy(model)
    flag = torch.utils._python_dispatch.is_in_torch_dispatch_mode()  # the compiler of torch 2.4 leaves it set
    with guard(model if on_the_wrapper else model.module, mode="warn") as handle, warned():
        for x in SafeDataLoader(torch.rand(4 * B, 9, 4), 2 * B):
            assert torch.equal(model(x), plain(x))
    layer = "module.head" if on_the_wrapper else "head"
    assert [(finding.check, finding.layer) for finding in handle.findings] == [("batch-as-features", layer)] * wrong
    assert torch.utils._python_dispatch.is_in_torch_dispatch_mode() == flag


def test_functional_call():
    guard(model := Net(lambda m, x: m.head(x.T), head=nn.Linear(B, 2)), batch_size=B)
    weights = {name: value.detach() + 1 for name, value in model.named_parameters()}
    with pytest.raises(BatchAxisError, match="features"):
        torch.func.functional_call(model, weights, torch.rand(B, 4))


TAILS = {
    "quantile": lambda y: y.quantile(0.3, dim=1),
    "ctc": lambda y: F.ctc_loss(
        y.expand(8, B, 5).log_softmax(-1), torch.ones(B, 2).long(), torch.full((B,), 8), torch.full((B,), 2)
    ),
    "nested": lambda y: checkpoint(TAILS["quantile"], y.exp(), use_reentrant=False).quantile(0.5),
}


@pytest.mark.parametrize("name", TAILS)
def test_checkpointed_ops_that_save_other_tensors_under_a_mode(name):
    def run(model, x):
        return checkpoint(lambda x: TAILS[name](model.layer(x)).exp().sum(), x, use_reentrant=False)

    plain, x = Net(run, layer=nn.Linear(5, 5)), torch.rand(B, 5)
    guard(guarded := copy.deepcopy(plain), batch_size=B)
    plain(x).backward(), guarded(x).backward()
    torch.testing.assert_close(guarded.layer.weight.grad, plain.layer.weight.grad)


def test_a_call_from_inside_an_exception_handler():
    guard(model := Net(lambda m, x: m.head(x)[-1], head=nn.Linear(4, 2)), batch_size=B)
    try:
        raise RuntimeError("size")
    except RuntimeError as error:
        with warned() as findings:
            model(torch.rand(B, 4))
        assert not hasattr(error, "__notes__")
    assert [finding.check for finding in findings] == ["one-sample-output"]


def test_a_guarded_loss_inside_a_guarded_model_keeps_its_own_options():
    loss = nn.L1Loss()
    outer = guard(model := Net(lambda m, x: loss(m.head(x), x[:, 0]), head=nn.Linear(4, 1)), batch_size=B)
    inner = guard(loss, mode="warn")
    with warned():
        model(torch.rand(B, 4))
    assert ([finding.check for finding in inner.findings], outer.findings) == (["loss-broadcast"], [])


@pytest.mark.parametrize("name", ["quantile", "ctc"])
def test_a_checkpoint_around_the_whole_guarded_call(name):
    plain, x = Net(lambda m, x: TAILS[name](m.layer(x)).exp(), layer=nn.Linear(5, 5)), torch.rand(B, 5)
    guard(guarded := copy.deepcopy(plain), batch_size=B)
    for model in (plain, guarded):
        checkpoint(lambda x, m=model: m(x).flatten().quantile(0.5), x, use_reentrant=False).backward()
    torch.testing.assert_close(guarded.layer.weight.grad, plain.layer.weight.grad)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="they do so without a guard too")
def test_blocks_whose_forward_is_compiled_do_not_each_compile_anew():
    torch.compiler.reset()
    blocks = [Net(lambda m, x: m.layer(x).relu(), layer=nn.Linear(4, 4)) for _ in range(12)]
    for block in blocks:
        block.run = blocks[0].run
        block.forward = torch.compile(block.forward, fullgraph=True, backend="eager")
    guard(model := nn.Sequential(*blocks), batch_size=B)
    with warned():
        assert all(model(torch.rand(B, 4)).shape == (B, 4) for _ in range(3))


def test_another_mode_on_top_of_an_interrupted_call():
    def interrupt(model, x):
        raise KeyboardInterrupt

    handle = guard(model := Net(interrupt), batch_size=B)
    with pytest.raises(KeyboardInterrupt):
        model(torch.rand(B, 4))
    model.run = lambda m, x: x
    with FlopCounterMode(display=False):
        model(torch.rand(B, 4))
    handle.remove()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_lazy_layers():
    guard(model := nn.Sequential(nn.LazyLinear(4), nn.LSTM(4, 3)), batch_size=B)
    with pytest.raises(BatchAxisError, match="time steps"):
        model(torch.rand(B, 9, 5))


@pytest.mark.parametrize("nested", [False, True])
def test_an_rnn_under_autocast_and_inference_mode_is_unchanged(nested):
    plain, x = nn.GRU(6, 6, batch_first=True), torch.rand(4, 5, 6)
    plain = nn.Sequential(plain) if nested else plain
    guard(guarded := copy.deepcopy(plain), batch_size=4)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(guarded(x)[0], plain(x)[0])


@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(4, 4, batch_first=True), lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)]
)
def test_a_deep_layer_that_the_loop_calls_itself(make):
    guard(nn.Sequential(nn.Sequential(nn.Sequential(layer := make()))), batch_size=B)
    with pytest.raises(BatchAxisError, match="time steps"):
        layer(torch.rand(B, 9, 4).transpose(0, 1))


def test_parts_that_are_never_entered_give_their_hooks_up():
    guard(model := Net(lambda m, x: m.body(x), body=nn.Linear(4, 4), extra=nn.Linear(4, 4)), batch_size=B)
    for _ in range(20):
        model.extra(model(torch.rand(B, 4)))
    assert (len(model.body._forward_pre_hooks), len(model.extra._forward_pre_hooks)) == (0, 1)
