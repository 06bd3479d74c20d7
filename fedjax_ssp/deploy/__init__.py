"""Training on the real clock: one coordinator and one worker, for threads, Ray and sites."""
