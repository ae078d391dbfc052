"""Finding, cropping and measuring leaves. It needs no torch."""
