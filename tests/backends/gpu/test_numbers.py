"""The GPU's parser reads each spelling of a number as the plain reader does."""

import pytest


def test_numbers_with_exponents_are_parsed_like_the_plain_reader(gpu):
    pytest.importorskip("pandas")
    from tests.support import lines

    lines.check_exponents()
