"""The jobs that label images with a model: masks for boxes, and complete datasets from phrases."""
