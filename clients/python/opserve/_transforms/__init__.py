"""Function transforms: `jit`, `grad`, `value_and_grad`, `jvp` and `vmap`."""
