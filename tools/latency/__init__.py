"""Published latencies of Orin boards, and the networks that they were measured on."""
