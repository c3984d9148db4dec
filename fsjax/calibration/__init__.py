"""From scores to p-values and thresholds, using held-out normal examples. Imports no method."""
