"""What every optimizer shares: groups, counts, master weights and the choice of engine."""
