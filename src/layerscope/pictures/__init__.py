"""Arrays in, RGB pixels out."""
