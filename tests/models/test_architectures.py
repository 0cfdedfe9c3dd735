"""Tiny Hugging Face models of many kinds: outputs and every gradient, wholly on XLA."""

import copy

import pytest
import torch
import transformers as hf

import dynaxla
from tests.helpers import assert_same, on_xla, slow_except

VOCABULARY = 50
WIDTHS = {"hidden_size": 16, "intermediate_size": 24}
ENCODER = WIDTHS | {"num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = ENCODER | {"vocab_size": VOCABULARY}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False}
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = SPECIAL_TOKENS | {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "decoder_start_token_id": 1,
    "use_cache": False,
    **{
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
    },
}


def tokens(length=7):
    return torch.randint(3, VOCABULARY, (2, length))


def text():
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    return {"input_ids": tokens(), "attention_mask": mask, "labels": tokens()}


def images(size=16):
    return {"pixel_values": torch.randn(2, 3, size, size), "labels": torch.tensor([0, 1])}


def captioned_images():
    return {"input_ids": tokens(), "pixel_values": images()["pixel_values"], "return_loss": True}


def spectrograms():
    return {"input_features": torch.randn(2, 8, 20), "labels": tokens(5)}


def waveforms():
    return {"input_values": torch.randn(2, 200), "labels": torch.tensor([0, 1])}


ARCHITECTURES = {
    "bert": (hf.BertForMaskedLM, TEXT, text),
    "deberta-v2": (
        hf.DebertaV2ForTokenClassification,
        TEXT
        | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4}
        | {"num_labels": VOCABULARY},
        text,
    ),
    "gpt2": (hf.GPT2LMHeadModel, TEXT | SPECIAL_TOKENS | {"use_cache": False}, text),
    "llama": (hf.LlamaForCausalLM, DECODER, text),
    "gemma2": (hf.Gemma2ForCausalLM, DECODER | {"head_dim": 4, "sliding_window": 3}, text),
    "bloom": (
        hf.BloomForCausalLM,
        {"vocab_size": VOCABULARY, "hidden_size": 16, "n_layer": 1, "use_cache": False},
        text,
    ),
    "t5": (
        hf.T5ForConditionalGeneration,
        {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1}
        | {"num_heads": 2, "decoder_start_token_id": 0, "use_cache": False},
        text,
    ),
    "vit": (hf.ViTForImageClassification, ENCODER | {"image_size": 16, "patch_size": 4}, images),
    "swin": (
        hf.SwinForImageClassification,
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2]}
        | {"window_size": 4},
        images,
    ),
    "convnext": (
        hf.ConvNextForImageClassification,
        {"num_stages": 2, "hidden_sizes": [8, 12], "depths": [1, 1], "layer_scale_init_value": 0.5},
        images,
    ),
    "resnet": (
        hf.ResNetForImageClassification,
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        lambda: images(32),
    ),
    "segformer": (
        hf.SegformerForSemanticSegmentation,
        {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 12]}
        | {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2]}
        | {"mlp_ratios": [2, 2], "decoder_hidden_size": 8},
        lambda: images() | {"labels": torch.randint(2, (2, 16, 16))},
    ),
    "clip": (
        hf.CLIPModel,
        {
            "text_config": TEXT | SPECIAL_TOKENS,
            "vision_config": ENCODER | {"image_size": 16, "patch_size": 8},
            "projection_dim": 8,
        },
        captioned_images,
    ),
    "whisper": (
        hf.WhisperForConditionalGeneration,
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
        spectrograms,
    ),
    "wav2vec2": (
        hf.Wav2Vec2ForSequenceClassification,
        ENCODER
        | {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [8, 3], "mask_time_prob": 0.0}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        waveforms,
    ),
}


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", slow_except(ARCHITECTURES, "llama"))
def test_forward_and_backward_match_eager(name):
    kind, settings, make_inputs = ARCHITECTURES[name]
    # Evaluation mode turns dropout off; batch norm still learns its statistics.
    eager = kind(kind.config_class(**settings)).eval()
    for module in eager.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train()
    model, inputs = copy.deepcopy(eager), make_inputs()

    want, got = eager(**inputs), on_xla(model, fullgraph=False)(**inputs)
    forward_runs = dynaxla.stats().executions
    want.loss.backward()
    got.loss.backward()

    assert 0 < forward_runs < dynaxla.stats().executions
    assert_same(got.to_tuple()[:2], want.to_tuple()[:2], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(gradients(model), gradients(eager), rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
