"""The web page of `leafnet serve`. It needs the `serve` extra."""
