"""An optional first stage of PolyFormer and PCAN: each image feature proposes a box, and the text selects one."""
