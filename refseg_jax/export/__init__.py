"""`refseg export`: converts a model to StableHLO or ONNX graphs, and checks them against the model."""
