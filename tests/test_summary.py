"""What the console's line says about the time that attention takes."""

import pytest

from attention_pilot.nodes.summary import summary


@pytest.mark.parametrize(("share", "ending"), [(0.1, "than another 1.11x."), (0.6, "20.0 s.")])
def test_a_small_share_of_the_step_is_stated_as_a_ceiling_on_the_gain(share, ending):
    time = {"attention_share": share, "model_seconds": 20.0}
    time |= {"attention_estimated": False, "saved_seconds": None}
    data = {"backend": "Auto", "quality": "fast", "time": time}
    data |= {"sparse_steps": [], "kept_dense": [], "warnings": []}
    assert summary(data, "PyTorch x1.").endswith(ending)
