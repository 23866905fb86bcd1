"""The fast path: several clients of a built-in `mlp` or `cnn`, trained as one stack.

It takes the steps of the plain trainer on the same batches, and differs only by rounding.
"""
