import sys

import jax
import jax.numpy as jnp


def loss(weights, inputs):
    return jnp.mean((jnp.tanh(inputs @ weights[0]) @ weights[1] - jnp.sin(inputs)) ** 2)


@jax.jit
def step(weights, key):
    value, slopes = jax.value_and_grad(loss)(weights, jax.random.normal(key, (512, 128)))
    return weights - 0.1 * slopes, value


key = jax.random.key(0)
weights = 0.1 * jax.random.normal(key, (2, 128, 128))
for number in range(3000 * int(sys.argv[1])):
    weights, value = step(weights, jax.random.fold_in(key, number))
    print(number, float(value))
jnp.save("weights.npy", weights)
