"""The pre-norm transformer of CLIP, SigLIP and DINOv2, as an image encoder and as a text encoder."""
