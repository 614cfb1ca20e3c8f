"""Each framework's optimizer classes as data. Nothing here imports a framework."""
