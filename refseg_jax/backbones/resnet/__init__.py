"""ResNet (He et al., 2016) with frozen batch norms."""
