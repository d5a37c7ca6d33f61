"""An agent as an ONNX model, which is run against the agent before it is kept."""
