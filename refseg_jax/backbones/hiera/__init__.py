"""Hiera, the hierarchical vision transformer that SAM 2 uses as its image encoder."""
