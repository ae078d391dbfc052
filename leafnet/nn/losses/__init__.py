"""Criteria. Each is a plain `nn.Module`; `criterion.py` says how one is called."""
