"""Formats that hold one record after another."""
