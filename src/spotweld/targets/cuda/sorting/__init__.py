"""The radix sort of long rows."""
