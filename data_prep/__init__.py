"""Offline jobs that create and extend datasets: the `refseg-prep` command.

A reader in `readers/` lists one `Job` per image. Each job uses `annotations/` to build a `Record`, and `writer/` runs
the jobs and stores their records. `templates`, `prior_boxes/` and `show` generate expressions, add a detector's boxes
and visualize a dataset.
"""
