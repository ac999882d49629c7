"""How the CPU's forms cut up their work."""

import jax


def largest_divisor(number: int, most: int) -> int:
    """The largest divisor of `number` that is no more than `most`, or else 1."""
    return next((n for n in range(min(number, most), 1, -1) if number % n == 0), 1)


def turns_merged(backward: bool) -> int:
    """How many turns' work a convolution's loop takes on at once."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return 8  # a lone device has all the cores, and XLA spreads only a large product over them
    return 4 if backward else 1  # going back, each turn adds to the kernel's whole gradient
