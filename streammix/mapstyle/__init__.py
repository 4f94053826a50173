"""Fixed counts for random-access data, through torch's `batch_sampler`."""
