"""The HTTP server of `refseg serve`: a JSON API and a demo page. No module of this package imports JAX."""
