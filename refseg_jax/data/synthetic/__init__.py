"""Built-in datasets whose scenes are generated on demand."""
