"""The layerscope command."""
