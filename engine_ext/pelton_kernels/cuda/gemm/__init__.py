"""Plans and launches the GEMMs."""
