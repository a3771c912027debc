"""The on-disk format of prepared datasets."""
