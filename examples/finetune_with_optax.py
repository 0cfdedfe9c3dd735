"""Fine-tune a pretrained PyTorch encoder with optax, then load the weights back into PyTorch."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

import dynaxla

SENTENCES = {
    "The film was a joy from start to finish.": 1,
    "The film was dull from start to finish.": 0,
    "I would gladly eat here again.": 1,
    "I will never eat here again.": 0,
    "The battery lasts all week.": 1,
    "The battery died within an hour.": 0,
    "The staff were kind and quick.": 1,
    "The staff were rude and slow.": 0,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rate", type=float, default=1e-4)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(arguments.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    inputs = dict(tokenizer(list(SENTENCES), padding=True, return_tensors="pt"))
    batch = {name: tensor.numpy() for name, tensor in inputs.items()}
    labels = jnp.array(list(SENTENCES.values()))

    # Each conversion keeps the mode that it finds, so only the first has dropout.
    params, in_training = dynaxla.to_jax(model.train(), kwargs=inputs)
    _, predict = dynaxla.to_jax(model.eval(), kwargs=inputs)
    optimizer = optax.adamw(arguments.rate)

    @jax.jit
    def step(params, state, batch, rng):
        def loss_of(params):
            logits = in_training(params, **batch, rng=rng).logits
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, grads = jax.value_and_grad(loss_of)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = jax.jit(optimizer.init)(params)
    for number in range(arguments.steps):
        params, state, loss = step(params, state, batch, jax.random.key(number))
        if number % 5 == 0 or number == arguments.steps - 1:
            print(f"step {number}: loss {loss:.4f}")

    model.load_state_dict({name: torch.tensor(np.asarray(p)) for name, p in params.items()})
    with torch.no_grad():
        logits = model(**inputs).logits.numpy()
    print(f"Right on {(logits.argmax(1) == labels).sum()} of {len(labels)} training sentences")
    print(
        f"Largest difference from eager: {abs(predict(params, **batch).logits - logits).max():.1e}"
    )


if __name__ == "__main__":
    main()
