"""The format before TensorFlow 1.0: each file is one table, with the values inside protobuf messages."""
