"""What the backend can tell of a compilation: traces, checks, reports and repro scripts."""
