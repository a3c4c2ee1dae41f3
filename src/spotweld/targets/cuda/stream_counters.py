"""Counters that a kernel leaves zeroed, so that each stream can keep its own between launches."""

NAME, STREAMS = "spotweld_stream_counters", 64


def declaration(count: int) -> str:
    """With this in its module, the engine may skip a zeroing launch. See native/launches.h."""
    return f"SW_GLOBAL int {NAME}[{STREAMS}][{count}];"
