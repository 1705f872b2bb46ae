import pytest

import tpu_ray


def failure_of(function, *args, **kwargs):
    """The diagnosis of the GangError that the call must raise."""
    with pytest.raises(tpu_ray.GangError) as raised:
        function(*args, **kwargs)
    return raised.value.diagnosis
