"""Results, summary statistics, tables and plots."""
