"""The one socket stack, for ranks and for monitors. It never imports torch."""
