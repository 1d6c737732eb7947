"""Readers of databases and streams, each a thin layer over its maker's client."""
