"""The keys of cascade's cache entries. Data workers run this module, so it does not import JAX."""

import hashlib

from PIL import Image


def hash_values(*values: object) -> str:
    """Return a hexadecimal hash of `values`, each of which has a complete and stable `repr`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()


def hash_image(image: Image.Image) -> str:
    """Return a hexadecimal hash of the size and the pixels of an RGB `image`."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
