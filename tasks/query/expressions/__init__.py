"""Expressions over a row's columns: how they are written, shown and evaluated."""
