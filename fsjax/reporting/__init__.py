"""What users read: score tables, regions, masks and the HTML report."""
