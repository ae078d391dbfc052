"""What `inspect` finds in a data set."""
