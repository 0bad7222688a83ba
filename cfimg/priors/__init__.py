"""`Prior`, its components, and Gaussian linear algebra."""
