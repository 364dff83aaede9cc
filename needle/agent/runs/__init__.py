"""What comes before and after the loop: admission, a run's input and its response."""
