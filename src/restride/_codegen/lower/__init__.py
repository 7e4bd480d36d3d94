"""From a nest and a rule to a kernel and its arguments."""
