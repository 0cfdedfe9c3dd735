"""`dynaxla.optimize`, on small models of several families."""

import copy
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close

import dynaxla
from tests.helpers import slow_except

SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
DECODERS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, **HEADS),
    "mistral": lambda: transformers.MistralConfig(**SIZES, **HEADS, sliding_window=6),
    "gemma2": lambda: transformers.Gemma2Config(**SIZES, **HEADS, sliding_window=6),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, n_head=2, n_positions=64),
    "opt": lambda: transformers.OPTConfig(**SIZES, num_attention_heads=2, ffn_dim=48),
    "bloom": lambda: transformers.BloomConfig(**SIZES, n_head=2),
}
UNTIL_THE_END = {"max_new_tokens": 5, "eos_token_id": None, "pad_token_id": 0}


def pair(model, **options):
    return dynaxla.optimize(copy.deepcopy(model), fallback="error", **options), model


def decoders(name, **changes):
    config = DECODERS[name]()
    config.update({"initializer_range": 0.3, **changes})
    return pair(transformers.AutoModelForCausalLM.from_config(config).eval())


def prompt(batch, length, padding=0):
    ids = torch.randint(3, 97, (batch, length))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generate_alike(models, inputs, **settings):
    """The results of both, whose tokens and logits agree."""
    settings = UNTIL_THE_END | {"return_dict_in_generate": True, "output_logits": True} | settings
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(model.generate(**inputs, **settings))
    assert torch.equal(results[0].sequences, results[1].sequences)
    assert_close(results[0].logits, results[1].logits, rtol=1e-4, atol=1e-4)
    return results


def cache_of(result):
    [cache] = {id(v): v for v in result.values() if isinstance(v, transformers.Cache)}.values()
    return cache


@pytest.mark.parametrize("name", slow_except(DECODERS, "llama"))
def test_all_calls_of_generate_share_four_graphs(name):
    models = decoders(name)
    for sizes in [(1, 1), (1, 5), (3, 4, 2), (2, 1), (8, 30, 11), (1, 40), (2, 2)]:
        got, want = generate_alike(models, prompt(*sizes), do_sample=True)
        for a, b in zip(cache_of(got).layers, cache_of(want).layers, strict=True):
            assert_close((a.keys, a.values), (b.keys, b.values), rtol=1e-4, atol=1e-4)
    stats = dynaxla.stats()
    assert stats.executions == 7 * 5 - 1 and stats.xla_compiles <= 8
    # A prompt that fills a sliding window is a case of its own.
    assert stats.graphs <= (6 if name in ("mistral", "gemma2") else 4)


@pytest.mark.slow
def test_nothing_compiles_after_a_warm_up():
    fast, _ = decoders("llama", num_hidden_layers=1)

    def chat(batch, length, padding=0):
        fast.generate(**prompt(batch, length, padding), **UNTIL_THE_END, do_sample=True)

    done = dynaxla.warmup(chat, batch=(1, 8), length=(1, 512))
    assert done.graphs <= 4 and done.xla_compiles <= 12
    dynaxla.reset_stats()
    for sizes in [(1, 1), (8, 512, 100), (3, 17, 2), (7, 1), (1, 300), (2, 2)]:
        chat(*sizes)
    dynaxla.wait()
    assert (dynaxla.stats().graphs, dynaxla.stats().xla_compiles) == (0, 0)


@pytest.mark.slow
def test_a_cache_that_is_reordered_cropped_copied_or_outgrown():
    models = decoders("llama", num_hidden_layers=1)
    generate_alike(models, prompt(1, 6), num_beams=3)
    generate_alike(models, prompt(1, 1022))
    repeating = {"input_ids": torch.tensor([[5, 6, 7] * 4])}
    generate_alike(models, repeating, prompt_lookup_num_tokens=3, output_logits=False)
    first = generate_alike(models, prompt(1, 6))
    kept = cache_of(first[0]).layers[0].keys
    before, longer = kept.clone(), torch.cat([first[0].sequences, torch.tensor([[8, 9]])], 1)
    keyword = (
        "cache" if "cache" in inspect.signature(models[1].forward).parameters else "past_key_values"
    )
    for duplicate in (copy.deepcopy, lambda cache: cache):
        later = [
            model.generate(longer, **{keyword: duplicate(cache_of(result))}, **UNTIL_THE_END)
            for model, result in zip(models, first, strict=True)
        ]
        assert torch.equal(*later) and torch.equal(kept, before)


@pytest.mark.slow
def test_a_static_cache_and_attention_weights():
    models = decoders("llama", num_hidden_layers=1, _attn_implementation="eager")
    generate_alike(models, prompt(2, 5, 1), cache_implementation="static")
    got, want = generate_alike(models, prompt(2, 5, 1), output_attentions=True)
    assert_close(got.attentions, want.attentions)


@pytest.mark.parametrize("name", slow_except(["whisper", "t5", "bart"], "whisper"))
def test_an_encoder_reaches_xla_too(name):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 32, "vocab_size": 97}
    sizes |= {
        f"{side}coder_{n}": 2 for side in ("en", "de") for n in ("attention_heads", "ffn_dim")
    }
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], 1)
    if name == "whisper":
        config = transformers.WhisperConfig(**sizes, **special, max_source_positions=20)
        config.begin_suppress_tokens = None
        model, inputs = (
            transformers.WhisperForConditionalGeneration(config),
            lambda n: {"input_features": torch.randn(n, 80, 40)},
        )
    else:
        t5 = transformers.T5Config(
            vocab_size=97, d_model=32, d_ff=48, num_layers=1, num_heads=2, **special
        )
        config = t5 if name == "t5" else transformers.BartConfig(**sizes)
        model, inputs = (
            transformers.AutoModelForSeq2SeqLM.from_config(config),
            lambda n: prompt(n, n + 4, 1),
        )
    models = pair(model.eval())
    for batch in (2, 3, 4):
        generate_alike(models, inputs(batch))
    assert dynaxla.stats().graphs <= 4 and dynaxla.stats().executions == 3 * (1 + 5)


def test_any_module_has_a_dynamic_batch_and_length_at_once():
    fast, eager = pair(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax(1)))
    for shape in [(8, 8, 8), (3, 11, 8), (2, 2, 8)]:
        assert_close(fast(x := torch.randn(shape)), eager(x))
        assert not vars(x)
    assert (dynaxla.stats().graphs, dynaxla.stats().xla_compiles) == (1, 1)
    assert dynaxla.explain(fast, x).graphs and dynaxla.stats().graphs == 1
    assert_close(dynaxla.export(fast, (x,))(x), eager(x))
    weights, apply = dynaxla.to_jax(fast, (x,))
    assert_close(torch.tensor(apply(weights, x.numpy()).tolist()), eager(x))


def test_saving_is_as_it_was(tmp_path):
    fast, eager = decoders("gpt2")
    assert inspect.signature(fast.forward) == inspect.signature(eager.forward)
    assert_close(fast.state_dict(), eager.state_dict())
    for name, model in (("fast", fast), ("eager", eager)):
        model.save_pretrained(tmp_path / name)
    files = [
        {p.name: p.read_bytes() for p in folder.iterdir()} for folder in tmp_path.glob("[fe]a*")
    ]
    assert files[0] == files[1]
    assert b"dynaxla" not in pickle.dumps(fast)
    torch.save(fast, stream := io.BytesIO())
    stream.seek(0)
    inputs = prompt(1, 3)
    for twin in (torch.load(stream, weights_only=False), copy.deepcopy(fast)):
        assert_close(twin(**inputs).logits, eager(**inputs).logits)
        twin.lm_head.weight.data.zero_()
        assert not twin(**inputs).logits.any()


@pytest.mark.slow
@pytest.mark.parametrize("is_inside", [False, True])
def test_lora_under_trainer_has_eagers_losses(tmp_path, is_inside):
    peft = pytest.importorskip("peft")
    config = DECODERS["gpt2"]()
    config.update(dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0))
    base = transformers.GPT2LMHeadModel(config)
    rows = [{"input_ids": torch.randint(3, 97, (n % 23 + 3,))} for n in range(0, 170, 10)]

    def collate(items):
        ids = torch.nn.utils.rnn.pad_sequence([item["input_ids"] for item in items], True)
        return {"input_ids": ids, "attention_mask": ids.sign(), "labels": ids.where(ids > 0, -100)}

    def losses(optimize):
        torch.manual_seed(0)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = copy.deepcopy(base)
        model = peft.get_peft_model(optimize(model) if is_inside else model, lora)
        settings = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
        settings |= {"logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.01, **settings)
        trainer = transformers.Trainer(
            model if is_inside else optimize(model), arguments, collate, rows, rows
        )
        trainer.train()
        return [
            log[key]
            for log in trainer.state.log_history
            for key in ("loss", "eval_loss")
            if key in log
        ]

    assert losses(dynaxla.optimize) == pytest.approx(losses(lambda model: model), rel=1e-4)
    assert dynaxla.stats().graphs == 4 and not dynaxla.stats().fallback_ops


@pytest.mark.parametrize(
    "model, options, error, message",
    [
        (torch.sin, {}, TypeError, "torch.nn.Module"),
        (torch.compile(torch.nn.ReLU(), backend="eager"), {}, TypeError, "torch.compile"),
        (torch.nn.ReLU(), {"freese": True}, dynaxla.OptionError, "did you mean 'freeze'"),
    ],
)
def test_bad_arguments_are_refused_at_once(model, options, error, message):
    with pytest.raises(error, match=message):
        dynaxla.optimize(model, **options)


@pytest.mark.slow
def test_transformers_stays_optional():
    code = "import sys, torch, dynaxla; dynaxla.optimize(torch.nn.ReLU())(torch.ones(2))"
    code += "; sys.exit('transformers' in sys.modules or not dynaxla.stats().executions)"
    subprocess.run([sys.executable, "-c", code], check=True)
