"""Logs: tables whose rows are ordered by time and machine, and scored in windows."""
