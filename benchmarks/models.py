"""The measured models: Hugging Face architectures in float32, with random weights."""

from typing import NamedTuple

import torch
from transformers import (
    BertConfig,
    BertModel,
    ConvNextConfig,
    ConvNextForImageClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MobileNetV2Config,
    MobileNetV2ForImageClassification,
    ResNetConfig,
    ResNetForImageClassification,
    ViTConfig,
    ViTForImageClassification,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def bert():
    return BertModel(BertConfig(num_hidden_layers=6))


def minilm(layers=6):
    return BertModel(BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=layers))


def pretrained_minilm():
    return BertModel.from_pretrained(MINILM)


def gpt2(**size):
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(use_cache=False, **no_dropout, **size))


def small_gpt2():
    return gpt2(n_layer=4, n_embd=384, n_head=6)


def distilgpt2():
    return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")


def smollm2(dtype=torch.float32):
    return LlamaForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)


def llama():
    config = LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=8,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def vit_s():
    config = ViTConfig(
        hidden_size=384, intermediate_size=1536, num_attention_heads=6, num_labels=1000
    )
    return ViTForImageClassification(config)


def _with_batch_statistics(model):
    """Fresh statistics let activations fade into denormals, which are slow."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def resnet50():
    return _with_batch_statistics(ResNetForImageClassification(ResNetConfig(num_labels=1000)))


def resnet18():
    config = ResNetConfig(
        depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000
    )
    return _with_batch_statistics(ResNetForImageClassification(config))


def mobilenetv2():
    config = MobileNetV2Config(classifier_dropout_prob=0.0, num_labels=1000)
    return _with_batch_statistics(MobileNetV2ForImageClassification(config))


def convnext_t():
    # The default scale of 1e-6 would hide every block from the check of the outputs.
    config = ConvNextConfig(layer_scale_init_value=0.1, num_labels=1000)
    return ConvNextForImageClassification(config)


def quantized(make_model, scheme):
    """`scheme` names one of torchao's configurations."""
    from torchao import quantization

    model = make_model().eval()
    quantization.quantize_(model, getattr(quantization, scheme)())
    return model


def int4_smollm2():
    """In bfloat16, so that a group's scale and offset bring a weight to 5 bits, as in Q4_1."""
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import quantize_

    model = smollm2(torch.bfloat16).eval()
    quantize_(model, PrototypeInt4WeightOnlyConfig(group_size=32))
    return model


def resnext50():
    """As ResNet-50, with each 3x3 convolution twice as wide and in 32 groups."""
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    for block in (block for stage in model.resnet.encoder.stages for block in stage.layers):
        first, middle, last = block.layer
        old, width = middle.convolution, 2 * middle.convolution.in_channels
        first.convolution = torch.nn.Conv2d(first.convolution.in_channels, width, 1, bias=False)
        middle.convolution = torch.nn.Conv2d(width, width, 3, old.stride, 1, groups=32, bias=False)
        last.convolution = torch.nn.Conv2d(width, last.convolution.out_channels, 1, bias=False)
        first.normalization, middle.normalization = (torch.nn.BatchNorm2d(width) for _ in range(2))
    return _with_batch_statistics(model)


class Denoiser(torch.nn.Module):
    """A UNet of diffusers', with its loss."""

    def __init__(self):
        from diffusers import UNet2DModel

        super().__init__()
        self.unet = UNet2DModel(
            layers_per_block=1,
            block_out_channels=(64, 128, 256),
            down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
            attention_head_dim=32,
        )

    def forward(self, sample, timestep):
        noise = self.unet(sample, timestep, return_dict=False)[0]
        return _Denoised(noise, (noise - sample).square().mean())


class _Denoised(NamedTuple):
    noise: torch.Tensor
    loss: torch.Tensor
