"""Hashes that are the same in every run and on every machine."""

import hashlib
from collections.abc import Iterable

import numpy as np


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    """52 bits for each text, which a float64 holds exactly."""
    digests = bytearray()
    for text in texts:
        digests += hashlib.blake2b(text.encode(), digest_size=8).digest()
    return (np.frombuffer(digests, "<u8") >> 12).astype(np.int64)


def mix(first: np.ndarray, second: np.ndarray | int) -> np.ndarray:
    """A non-negative hash of two integers, through SplitMix64's finaliser."""
    bits = first.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.asarray(second).astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(1)).astype(np.int64)


def hash_rows(columns: Iterable[np.ndarray], size: int) -> np.ndarray:
    """A hash of each row of some float64 columns."""
    found = np.zeros(size, np.int64)
    for column in columns:  # One pattern of bits for both zeros, and for NaN.
        bits = np.where(np.isnan(column), np.pi, column + 0.0).view(np.int64)
        found = mix(found, bits)
    return found


def number_copies(hashes: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """Makes equal hashes distinct, by a count in the order of ``ties``."""
    order = np.lexsort([ties, hashes])
    copy = np.arange(len(order)) - hashes[order].searchsorted(hashes[order])
    distinct = np.empty_like(hashes)
    distinct[order] = mix(hashes[order], copy)
    return distinct
