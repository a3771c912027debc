"""PyTorch baselines, assembled from the modules of transformers. They need the torch extra."""
