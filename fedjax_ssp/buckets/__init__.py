"""Files at `gs://` and `s3://` URLs. The rest of the package reads and writes only local copies of them."""
