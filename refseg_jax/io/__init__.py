"""Local and remote files, downloads, and readers of images, videos and checkpoints."""
