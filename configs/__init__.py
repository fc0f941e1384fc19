"""The typed run and study configs, and what every command shares: errors, stored JSON, arguments."""
