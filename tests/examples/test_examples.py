import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import dynaxla
from examples import chat_from_bundle, train_gpt
from tests.hub import DISTILGPT2, MINILM, pretrained

EXAMPLES = Path(train_gpt.__file__).parent

pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch, capsys):
    """Run an example as a script, with fallbacks forbidden, and return what it prints."""
    monkeypatch.setenv("DYNAXLA_FALLBACK", "error")

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def difference(output):
    return float(re.search(r"difference from eager: (\S+)", output)[1])


def test_demo(run):
    pretrained(transformers.AutoModel, MINILM)
    output = run("embed_sentences.py")
    assert difference(output) < 1e-5
    assert re.search(r"eager: [\d.]+ ms a call\ndynaxla: [\d.]+ ms a call", output)
    assert "graphs=1, xla_compiles=1" in output
    assert re.search(r"lunch.\n  nearest \(0.\d+\): The midday meal", output)


def test_demo_without_the_hub(run, monkeypatch):
    def unreachable(name):
        raise OSError("no connection")

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", unreachable)
    output = run("embed_sentences.py")
    assert "out of reach" in output
    assert difference(output) < 1e-5
    assert dynaxla.stats().executions > 0


def test_gpt_learns_with_dropout(run):
    output = run("train_gpt.py", "--steps", 30, "--layers", 1)
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.7 * first
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().executions) == (2, 60)


def test_gpt_without_dropout_follows_eager():
    text = (EXAMPLES / "train_gpt.py").read_bytes()
    got, want = (list(train_gpt.train(text, 20, 2, 0.0, backend)) for backend in ("dynaxla", None))
    assert got == pytest.approx(want, rel=1e-4)
    assert (dynaxla.stats().executions, dynaxla.stats().fallback_ops) == (40, {})


def test_serving(run):
    arguments = ["--requests", 25, "--longest", 64, "--layers", 1, "--buckets", 16, 64]
    output = run("serve_variable_lengths.py", *arguments)
    assert difference(output) < 1e-4
    assert re.search(r"background: .* [1-9]\d* requests in ATen", output)
    assert re.search(r"warmed up: .* 0 graphs traced, 0 executables compiled, 0 loaded", output)
    assert dynaxla.stats().executions >= 50


def test_quantized_chat(run, tmp_path):
    pytest.importorskip("torchao")
    tokenizer = pretrained(transformers.AutoTokenizer, DISTILGPT2)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path)
    output = run("chat_quantized.py", "Hello", "--model", tmp_path, "--tokens", 2, "--compare")
    assert "Same tokens as eager: True" in output
    assert dynaxla.stats().executions == 2


def test_tensor_parallel_inference(run):
    first, second = re.findall(
        r"matches eager; it uploaded (\d+) weights", run("tensor_parallel.py")
    )
    assert int(first) > 20 and int(second) == 0


def test_generation(run, tmp_path):
    tokenizer = pretrained(transformers.AutoTokenizer, DISTILGPT2)
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, initializer_range=0.5)
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path)
    output = run("generate_text.py", "--model", tmp_path, "--tokens", 24)
    assert "Same tokens as eager: True" in output
    assert dynaxla.stats().executions >= 48
    assert dynaxla.stats().xla_compiles <= 8


def script(name, *arguments):
    """In a process of its own."""
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    return subprocess.check_output(command, text=True)


def test_fine_tuning_on_a_device_resumes_with_eagers_losses(tmp_path):
    tokenizer = pretrained(transformers.AutoTokenizer, DISTILGPT2)
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, initializer_range=0.5)
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path)

    def losses(file, *arguments):
        output = script("finetune_on_device.py", tmp_path / file, "--model", tmp_path, *arguments)
        return list(map(float, re.findall(r"loss ([\d.]+)", output)))

    got = losses("ours.pt", "--steps=2") + losses("ours.pt", "--steps=4")
    assert got == pytest.approx(losses("eager.pt", "--steps=4", "--platform=eager"), abs=2e-4)


def test_a_preview_of_a_large_llama():
    output = script("preview_8b.py", "--layers=1", "--devices=8", "--length=128")
    assert re.search(r"on each device: [\d.]+ GiB at the peak", output) and "all-gather" in output


def test_chat_from_a_bundle_has_eagers_tokens(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=2, initializer_range=0.5, eos_token_id=None, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    chat_from_bundle.export(model).save(tmp_path / "bundle")
    bundle = dynaxla.load(tmp_path / "bundle")
    for length in (150, 3):
        prompt = torch.randint(64, (1, length))
        wanted = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6)[
            0, length:
        ]
        assert list(chat_from_bundle.answer(bundle, prompt[0].tolist(), 6)) == wanted.tolist()


def test_training_through_an_ode_solver(run):
    first, *_, last = map(
        float, re.findall(r"loss (\S+)", run("train_through_ode.py", "--steps", 25))
    )
    assert last < 0.2 * first
    assert (dynaxla.stats().xla_compiles, dynaxla.stats().executions) == (2, 50)


def test_fine_tuning_with_optax(run, tmp_path):
    tokenizer = pretrained(transformers.AutoTokenizer, MINILM)
    config = transformers.BertConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    for part in (tokenizer, transformers.BertModel(config)):
        part.save_pretrained(tmp_path)
    output = run("finetune_with_optax.py", "--model", tmp_path, "--steps", 50, "--rate", 0.01)
    assert "Right on 8 of 8" in output
    assert difference(output) < 1e-4
