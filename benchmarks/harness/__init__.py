"""What the benchmarks share: problems, peers, the judge of an answer, and clocks."""
