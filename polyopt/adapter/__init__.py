"""The part of an adapter that is the same for every framework."""
