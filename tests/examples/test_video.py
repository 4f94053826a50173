import pytest

from tests.examples.test_pooled import figures, train


@pytest.mark.slow
def test_motion_is_learnt_from_clips_and_stills_at_their_counts(tmp_path):
    printed = train("video", tmp_path, 60)

    assert figures(r"(\d+) clips", printed) == [720, 240]
    assert figures(r"Right on (\d+) of the last 200", printed)[0] > 150  # guessing gives 50
