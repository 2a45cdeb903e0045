"""Self-contained HTML pages with charts, for `bench` and `watch`."""
