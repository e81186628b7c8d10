"""Times Chunkpoint beside its peers. tools/bench/run starts it; docs/performance.md explains it."""
