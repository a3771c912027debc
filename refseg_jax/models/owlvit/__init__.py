"""OWL-ViT, an open-vocabulary detector that scores each of its boxes against any text."""
