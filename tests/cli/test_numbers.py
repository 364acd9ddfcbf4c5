from argparse import ArgumentTypeError

import pytest

from unet3d.cli.arguments import at_most, not_negative, positive


def test_a_number_may_have_an_exponent():
    assert (not_negative("1e2"), positive("2e4"), at_most(100)("1e1")) == (100, 20_000, 10)


@pytest.mark.parametrize("parse", [not_negative, positive])
@pytest.mark.parametrize("text", ["nan", "inf", "-1", "", "ten"])
def test_what_is_no_usable_number_is_refused(parse, text):
    with pytest.raises(ArgumentTypeError):
        parse(text)
