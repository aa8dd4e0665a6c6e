"""Real architectures with random weights. The tests guard a few, and benchmarks/guard_architectures.py guards all."""

import contextlib
import copy
import functools

import timm
import torch
import torchvision
import transformers
from torch.utils._pytree import tree_leaves

from examples import warned
from safeloader import BatchAxisError, SafeDataLoader, guard

WIDTH = 16  # the size of some layer or axis in each of them


def image(side):
    return lambda: {"x": torch.rand(3, side, side)}


def text():
    return {"input_ids": torch.randint(4, 50, (WIDTH,)), "attention_mask": torch.ones(WIDTH, dtype=torch.long)}


def text_pair():
    return {**text(), "decoder_input_ids": torch.randint(4, 50, (5,))}


def pixels():
    return {"pixel_values": torch.rand(3, 32, 32)}


def transformer(name, **more):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(name, **{**sizes, "vocab_size": 50, "pad_token_id": 1, **more})
    return transformers.AutoModel.from_config(config)


TORCHVISION = """resnet18 resnext50_32x4d densenet121 squeezenet1_1 mobilenet_v2 mobilenet_v3_small shufflenet_v2_x0_5
mnasnet0_5 efficientnet_b0 regnet_y_400mf regnet_x_400mf convnext_tiny swin_t swin_v2_t"""
TIMM = """resnet10t seresnet18 ecaresnet26t skresnet18 resnest14d dla34 ghostnet_050 lcnet_035 tinynet_e rexnet_100
repvgg_a0 mobileone_s0 convnextv2_atto poolformer_s12 edgenext_xx_small mobilevit_xxs mobilevitv2_050 pvt_v2_b0
xcit_nano_12_p16_224 efficientvit_b0 nf_regnet_b0 fastvit_t8 repvit_m0_9 mambaout_femto"""
TIMM_SIZED = "vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 cait_xxs24_224 eva02_tiny_patch14_224 gmlp_ti16_224"
TEXT = "bert roberta albert electra distilbert deberta-v2 mpnet gpt2 gpt_neox opt bloom falcon phi convbert"
GROUPED = "llama mistral qwen2 gemma"
SMALL_DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}

ARCHITECTURES = {
    **{name: (functools.partial(torchvision.models.get_model, name), image(64)) for name in TORCHVISION.split()},
    "lraspp": (
        functools.partial(torchvision.models.segmentation.lraspp_mobilenet_v3_large, weights_backbone=None),
        image(64),
    ),
    "r3d_18": (torchvision.models.video.r3d_18, lambda: {"x": torch.rand(3, 4, 32, 32)}),
    "vit": (functools.partial(torchvision.models.VisionTransformer, 32, 8, 2, 2, WIDTH, 32), image(32)),
    **{f"timm {name}": (functools.partial(timm.create_model, name), image(64)) for name in TIMM.split()},
    **{
        f"timm {name}": (functools.partial(timm.create_model, name, img_size=64), image(64))
        for name in TIMM_SIZED.split()
    },
    **{name: (functools.partial(transformer, name), text) for name in TEXT.split()},
    **{
        name: (functools.partial(transformer, name, num_key_value_heads=1, head_dim=8), text)
        for name in GROUPED.split()
    },
    "mixtral": (functools.partial(transformer, "mixtral", num_key_value_heads=1), text),
    "mamba": (functools.partial(transformer, "mamba"), text),
    "t5": (functools.partial(transformer, "t5", d_kv=8, d_ff=32, num_decoder_layers=1), text_pair),
    "bart": (functools.partial(transformer, "bart", **SMALL_DECODER), text_pair),
    **{
        f"hf {name}": (functools.partial(transformer, name, image_size=32, patch_size=8), pixels)
        for name in ("vit", "beit", "dinov2")
    },
    "wav2vec2": (
        functools.partial(transformer, "wav2vec2", conv_dim=(WIDTH,) * 7, mask_time_prob=0.0),
        lambda: {"input_values": torch.rand(2000)},
    ),
}


def _step(model, batch, training):
    """Everything that one step leaves behind."""
    torch.manual_seed(1)
    model.train(training).zero_grad()
    with torch.set_grad_enabled(training):
        outputs = model(batch["x"]) if "x" in batch else model(**batch)
    outputs = [each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor) and each.is_floating_point()]
    if training:
        sum(output.square().mean() for output in outputs).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return outputs, gradients, list(model.buffers()), torch.get_rng_state()


def findings_on(name, batch_sizes=(1, 2, 3, WIDTH)):
    """What the guard finds. Raises `AssertionError` if it changes anything."""
    make, sample = ARCHITECTURES[name]
    plain = make()
    guarded, findings = copy.deepcopy(plain), []
    for size in batch_sizes:
        with warned(), guard(guarded, mode="warn") as handle:
            for batch in SafeDataLoader([sample() for _ in range(size)], size):
                for training in (True, False):
                    try:
                        expected = _step(plain, batch, training)
                    except ValueError as error:
                        assert size == 1 and "more than 1 value per channel" in str(error)  # torch's own refusal
                        guarded.load_state_dict(plain.state_dict())
                        continue
                    torch.testing.assert_close(_step(guarded, batch, training), expected, equal_nan=True)
        findings += handle.findings
    return findings


class WithFaultyHead(torch.nn.Module):
    """The head combines the samples, which only a guard that has followed them through the whole body can tell."""

    def __init__(self, body, size):
        super().__init__()
        self.body, self.head = body, torch.nn.Linear(size, 2)

    def forward(self, **batch):
        outputs = self.body(batch["x"]) if "x" in batch else self.body(**batch)
        first = next(each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor))
        return self.head(first.movedim(0, -1))


def _changed(tensor):
    """Normalised and noised, or with tokens masked: no value is left to know the batch by."""
    if tensor.is_floating_point():
        return (tensor - 0.5) / 0.25 + torch.randn_like(tensor)
    return tensor.masked_fill(torch.rand(tensor.shape) < 0.15, 1)


def catches_a_faulty_head(name, changed):
    """`changed` means that the loop changes the batch, whose size is that of a side, or of the sequence."""
    make, sample = ARCHITECTURES[name]
    last = next(iter(sample().values())).shape[-1]
    size = (last if last <= 64 else WIDTH) if changed else 5
    model = WithFaultyHead(make(), size)
    with warned(), guard(model) as handle, torch.no_grad(), contextlib.suppress(BatchAxisError):
        for batch in SafeDataLoader([sample() for _ in range(size)], size):
            model(**{key: _changed(value) if changed else value for key, value in batch.items()})
    return [(finding.check, finding.layer) for finding in handle.findings] == [("batch-as-features", "head")]
