"""SigLIP 2, which embeds images, image regions and texts in one space."""
