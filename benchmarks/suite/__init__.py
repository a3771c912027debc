"""The cases of `speed.py` and `accelerator.py`, their fixtures, and the runner. `cases.py` lists the cases."""
