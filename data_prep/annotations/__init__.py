"""Format-independent conversion of images, shapes and texts to records."""
