"""The pipeline that runs the jobs of a reader and stores their records as a dataset."""
