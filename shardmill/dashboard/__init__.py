"""A web view of the queue and of datasets. It keeps no state: Redis and storage have it all."""
