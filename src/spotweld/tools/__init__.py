"""Tools for people who want to see what the compiler did."""
