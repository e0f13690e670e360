"""Running ``T.PerSample`` ahead of the loop, in threads and in processes."""
