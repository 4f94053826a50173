"""The oracle itself notices a sample that is repeated or skipped."""

from contextlib import closing

import pytest

from tests.composition.oracle import Passes, assert_nothing_repeated_or_skipped
from tests.composition.pipelines import Pipeline


@pytest.mark.parametrize("source", ["counted tars", "indexed tars"])
def test_it_accepts_whole_passes_and_refuses_a_repeat_or_a_gap(data, source):
    pipeline = Pipeline(source)
    with closing(Passes("a", pipeline, data)) as passes:
        run = [{"n": number} for index in range(10) for number in passes.numbers(index)]

        assert_nothing_repeated_or_skipped(pipeline, passes, run[:30], run[30:])
        with pytest.raises(AssertionError, match="repeated"):
            assert_nothing_repeated_or_skipped(pipeline, passes, run[:30], run[29:])
        with pytest.raises(AssertionError, match="skipped"):
            assert_nothing_repeated_or_skipped(pipeline, passes, run[:30], run[31:])
