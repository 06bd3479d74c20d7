"""What users name: paths, text files, their own code, and models on the hub."""
