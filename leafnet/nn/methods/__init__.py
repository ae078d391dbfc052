"""Methods: what a training step does around its criterion. `method.py` says how to write one."""
