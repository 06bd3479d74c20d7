"""The executors: they run the two programs, in any order and place that gives the same result."""
