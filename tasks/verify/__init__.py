"""Check a dataset against its checksums and its inputs."""
