"""The image path of SAM 2.1, which segments the object inside a box."""
