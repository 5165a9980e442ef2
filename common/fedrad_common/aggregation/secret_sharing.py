"""Recovery of many Shamir secrets from the shares of the same holders.

`Shamir.combine` recomputes the Lagrange coefficients for every secret, so its total time is cubic
in the number of sites. This module computes them once, in PyCryptodome's own finite field.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add, mul

from Crypto.Protocol.SecretSharing import _Element


class SecretRecovery:
    """Lagrange interpolation at zero, for the shares with the given one-based indices."""

    def __init__(self, share_indices: Sequence[int]) -> None:
        points = [_Element(index) for index in share_indices]
        self._coefficients = []
        for point in points:
            others = [other for other in points if other is not point]
            # In GF(2^128), subtraction is the same as addition.
            denominator = reduce(mul, (point + other for other in others), _Element(1))
            self._coefficients.append(reduce(mul, others, denominator.inverse()))

    def recover_secret(self, shares: Sequence[bytes]) -> bytes:
        """Return the secret from its 16-byte shares, given in the order of `share_indices`."""
        terms = map(mul, map(_Element, shares), self._coefficients, strict=True)
        return reduce(add, terms).encode()
