"""What every other package shares: episodes, beliefs, files and their migrations, errors and the terminal."""
