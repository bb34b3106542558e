import pytest

from otdist._embedding.encoders.weights import ModelFiles


@pytest.fixture(scope="session")
def hub():
    """Return the directory of a hub model, or skip the test if it cannot be downloaded."""

    def find_directory(name):
        try:
            return ModelFiles.find(name).directory
        except ValueError as error:
            pytest.skip(str(error))

    return find_directory
