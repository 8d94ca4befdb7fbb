"""A chain of three gRPC services, run with and without guards. Its only interface is `demo-chain`."""
