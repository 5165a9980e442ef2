"""The gRPC schema, message framing, certificates and access to Flower's internals."""
