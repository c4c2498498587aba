"""Learn features by gradient descent through a ridge head, inside one jitted step.

Each task is a sine wave with its own amplitude and phase. The head is solved exactly from a few of
its points. The error on the others trains the features and the penalty, which all tasks share.
"""

import jax
import jax.numpy as jnp

import lsq_xp as lsq

TASKS, SHOTS, HIDDEN, FEATURES, RATE = 64, 6, 32, 4, 0.03


def features(parameters, x):
    return jnp.tanh(x[..., None] * parameters["slope"] + parameters["offset"]) @ parameters["mix"]


def loss(parameters, key):
    x_key, task_key = jax.random.split(key)
    x = jax.random.uniform(x_key, (TASKS, 4 * SHOTS), minval=-4, maxval=4)
    sine, cosine = jax.random.normal(task_key, (2, TASKS, 1))
    X, y = features(parameters, x), sine * jnp.sin(x) + cosine * jnp.cos(x)
    head = lsq.lstsq(X[:, :SHOTS], y[:, :SHOTS], alpha=jnp.exp(parameters["log_alpha"]))
    return jnp.mean((head.predict(X[:, SHOTS:]) - y[:, SHOTS:]) ** 2)


@jax.jit
def step(parameters, key):
    value, gradient = jax.value_and_grad(loss)(parameters, key)
    return jax.tree.map(lambda p, g: p - RATE * g, parameters, gradient), value


slope, offset, mix, *keys = jax.random.split(jax.random.key(0), 1504)
parameters = {
    "slope": jax.random.normal(slope, HIDDEN),
    "offset": 2 * jax.random.normal(offset, HIDDEN),
    "mix": jax.random.normal(mix, (HIDDEN, FEATURES)) / HIDDEN**0.5,
    "log_alpha": jnp.log(jnp.float32(0.1)),
}
for count, key in enumerate(keys):
    parameters, value = step(parameters, key)
    if count % 500 == 0:
        print(f"step {count:4}: error on held-out points {value:.4f}")
