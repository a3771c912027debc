"""The models. Other packages use them through `base.py`, `modules.py`, `registry.py` and `bundle.py`."""
