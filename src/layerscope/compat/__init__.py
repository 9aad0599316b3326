"""Every private name of another library that layerscope uses, each with its reason.

A name has a fallback here, or is listed in `needed`, which a new monitor checks.
"""
