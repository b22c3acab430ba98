"""A write-back cache in front of PostgreSQL, which lets `owl serve` run a batch of requests in a few round trips."""
