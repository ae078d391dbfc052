"""Readers: each turns one layout on disk into an `Index`."""
