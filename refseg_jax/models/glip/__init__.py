"""GLIP (Li et al., CVPR 2022), for inference only: it proposes the boxes that PCAN trains against."""
