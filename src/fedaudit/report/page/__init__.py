"""The report as one HTML page, with no script and no request to the network."""
