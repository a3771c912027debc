"""PCAN (Chen et al., 2022): a deformable query decoder with a mask head, trained against prior boxes."""
