"""What every layer needs: errors, settings, seeds, files, users' code and plain figures."""
