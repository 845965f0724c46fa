"""Lengths of time, for the terminal and the report."""


def duration(seconds: float) -> str:
    """Return a length of time as people say it: "0.25 s", "40 s", "12 min" or "3 h 5 min"."""
    if 0.01 < seconds < 10:
        return f"{seconds:.2g} s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    if minutes < 90:
        return f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60} min"
