"""Generate text with a cache that grows by a token a step, without compiling at every step."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dynaxla


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=48)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    inputs = tokenizer(args.prompt, return_tensors="pt")

    def generate(label):
        start = time.perf_counter()
        [tokens] = model.generate(
            **inputs,
            max_new_tokens=args.tokens,
            do_sample=False,
            no_repeat_ngram_size=2,
            pad_token_id=tokenizer.eos_token_id,
        )
        print(f"{label}: {time.perf_counter() - start:.2f} s")
        return tokens

    expected = generate("eager")
    dynaxla.optimize(model)
    generate("dynaxla, compiling")
    tokens = generate("dynaxla")

    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"Same tokens as eager: {torch.equal(tokens, expected)}")
    print(dynaxla.stats())


if __name__ == "__main__":
    main()
