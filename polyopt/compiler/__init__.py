"""From a rule to kernel source: trace it, split it into sweeps, print them."""
