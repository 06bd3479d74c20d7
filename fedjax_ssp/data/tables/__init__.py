"""From a table's file to features and labels."""
