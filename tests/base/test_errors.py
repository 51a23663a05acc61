"""Errors keep their data until an interface formats them."""

import pickle

import pytest

from gluon_car.base.errors import BadFileError, FormatError, summarize_error
from gluon_car.base.messages import Interface, Option
from gluon_car.shapes.loader import wrap_file_errors


def test_file_error_keeps_the_options_of_a_format_error():
    format_error = FormatError(t"use {Option('image_size', 48)}")
    with pytest.raises(BadFileError) as raised, wrap_file_errors("a.off"):
        raise pickle.loads(pickle.dumps(format_error))
    assert raised.value.format(Interface.CLI) == "a.off: use --image-size 48"
    assert raised.value.format(Interface.PYTHON) == "a.off: use image_size=48"


def test_summary_of_an_error_without_a_message_is_its_type():
    assert summarize_error(TimeoutError()) == "TimeoutError"
    assert summarize_error(OSError("\nrefused\ndetails")) == "refused"
