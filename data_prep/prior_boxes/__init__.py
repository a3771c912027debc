"""The job that adds prior boxes to a dataset. PCAN trains against them."""
