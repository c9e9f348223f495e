"""What Python changed in a call, its result, and the numbers and arrays that are data."""
