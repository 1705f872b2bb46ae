import time


def wait_until(condition, timeout_s=60, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout_s} s for {what or condition}"
        time.sleep(0.05)
    return value
