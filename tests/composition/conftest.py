import pytest

from tests.composition.pipelines import write_data

pytest.register_assert_rewrite("tests.composition.oracle")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("composition"))
