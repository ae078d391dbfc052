"""From run folders to numbers, tables and pages."""
