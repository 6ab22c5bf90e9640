"""Load tests with locust. Run them from the repository's root; see docs/operating/bench.md."""
