"""Writes streams to files, and plays them back."""
