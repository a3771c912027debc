"""A network as named array functions, which a Flax module or the graphs of an export implement."""
