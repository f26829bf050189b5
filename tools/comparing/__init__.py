"""What `longzoo compare` sets side by side: runs, or the results of benchmarks."""
