"""What stands beside a converted model: the names of its files, its manifest, and what a build reads from that."""
