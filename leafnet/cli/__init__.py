"""Dispatch and printing."""
