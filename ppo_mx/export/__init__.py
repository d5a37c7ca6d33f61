"""An agent outside ppo_mx: as a Gluon block, or as an ONNX model, which is run against it before it is kept."""
