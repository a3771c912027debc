"""PolyFormer (Liu et al., CVPR 2023): a box and polygons, emitted vertex by vertex."""
