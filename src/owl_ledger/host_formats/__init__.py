"""Result formats that hooks and importers share."""
