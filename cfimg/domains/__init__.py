"""What a valid input is: an image, or a row of a table."""
