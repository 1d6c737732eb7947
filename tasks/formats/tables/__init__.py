"""Formats that hold typed columns."""
