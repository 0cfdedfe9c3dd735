"""Chat with a language model whose weights torchao has quantized. Needs `pip install torchao`."""

import argparse
import contextlib
import time

import torch
from torchao import quantization
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import dynaxla


def packed_int4():
    """torchao's Int4WeightOnlyConfig needs a GPU; this one packs for the CPU."""
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return PrototypeInt4WeightOnlyConfig(group_size=32)


SCHEMES = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8-dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
    "int4": packed_int4,
}


def typed_messages():
    """Until an empty line, or the end of the input."""
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while message := input("> ").strip():
            yield message


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("messages", nargs="*", help="your turns; without any, you type them")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--scheme", choices=SCHEMES, default="int8")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--tokens", type=int, default=96, help="the longest reply")
    parser.add_argument("--compare", action="store_true", help="also answer in eager")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    quantization.quantize_(model, SCHEMES[args.scheme]())
    dynaxla.optimize(model)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    def answer(label, chat, streamer=None):
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        start = time.perf_counter()
        [tokens] = model.generate(
            **inputs,
            max_new_tokens=args.tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
            streamer=streamer,
        )
        reply = tokens[inputs["input_ids"].shape[1] :]
        print(f"[{label}: {len(reply)} tokens in {time.perf_counter() - start:.1f} s]")
        return reply

    print("The first replies wait for compilation.")
    chat = []
    for message in args.messages or typed_messages():
        chat.append({"role": "user", "content": message})
        reply = answer("dynaxla", chat, streamer)
        if args.compare:
            with torch.compiler.set_stance("force_eager"):
                print(f"Same tokens as eager: {torch.equal(reply, answer('eager', chat))}")
        text = tokenizer.decode(reply, skip_special_tokens=True)
        chat.append({"role": "assistant", "content": text})
    print(dynaxla.stats())


if __name__ == "__main__":
    main()
