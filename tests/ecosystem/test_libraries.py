"""Libraries that compile for their users, each used as its own manual says."""

import copy

import pytest
import torch
import transformers as hf

import dynaxla
from tests.hub import MINILM, pretrained

TINY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "initializer_range": 0.3}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(autouse=True)
def no_fallback(fresh_compiler, monkeypatch):
    monkeypatch.setenv("DYNAXLA_FALLBACK", "error")


@pytest.mark.slow
def test_a_pipeline_with_module_compile():
    model = hf.BertForSequenceClassification(hf.BertConfig(**TINY))
    tokenizer = pretrained(hf.AutoTokenizer, MINILM)
    classify = hf.pipeline("text-classification", model.eval(), tokenizer=tokenizer, device="cpu")
    texts = ["Good.", "A rather longer remark.", "And a third one, to be sure of it."]
    want = classify(texts)
    classify.model.compile(backend="dynaxla")
    assert classify(texts) == [r | {"score": pytest.approx(r["score"], abs=1e-5)} for r in want]
    assert dynaxla.stats().executions >= len(texts)


def test_generate_with_a_compile_config():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, **TINY)).eval()
    prompt = torch.randint(3, 50, (2, 5))
    settings = {"min_new_tokens": 10, "max_new_tokens": 10, "cache_implementation": "static"}
    want = model.generate(prompt, **settings)

    config = hf.CompileConfig(backend="dynaxla")
    # Otherwise transformers compiles only on an accelerator.
    config._compile_all_devices = True
    assert torch.equal(model.generate(prompt, compile_config=config, **settings), want)
    assert dynaxla.stats().executions >= 9


def trainer_losses(model, folder, **settings):
    torch.manual_seed(0)
    data = [{"input_ids": torch.randint(1, 50, (6,)), "labels": n % 2} for n in range(16)]
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        **settings,
    )
    trainer = hf.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def classifier():
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=50, **TINY, **NO_DROPOUT))


@pytest.mark.slow
def test_trainer_with_module_compile(tmp_path):
    model = classifier()
    want = trainer_losses(copy.deepcopy(model), tmp_path)
    model.compile(backend="dynaxla")
    assert trainer_losses(model, tmp_path) == pytest.approx(want, rel=1e-3)
    assert dynaxla.stats().executions >= 8


@pytest.mark.xfail(raises=ValueError, reason="accelerate takes only the backends in its own enum")
def test_trainer_with_torch_compile_backend(tmp_path):
    trainer_losses(classifier(), tmp_path, torch_compile_backend="dynaxla")
    assert dynaxla.stats().executions >= 8


@pytest.mark.slow
@torch.no_grad()
def test_timm():
    timm = pytest.importorskip("timm", exc_type=ImportError)
    model, images = timm.create_model("test_efficientnet").eval(), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(torch.compile(model, backend="dynaxla")(images), model(images))
    assert dynaxla.stats().executions == 1


@pytest.mark.slow
def test_sentence_transformers():
    library = pytest.importorskip("sentence_transformers", exc_type=ImportError)
    pretrained(hf.AutoModel, MINILM)
    model, texts = library.SentenceTransformer(MINILM, device="cpu"), ["One.", "Another one."]
    want = model.encode(texts)
    model.compile(backend="dynaxla")
    torch.testing.assert_close(model.encode(texts), want)
    assert dynaxla.stats().executions > 0
