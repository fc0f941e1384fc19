"""What every part shares: errors, files, locks, cores and the console."""
