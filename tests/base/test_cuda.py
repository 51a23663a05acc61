"""Parsing device names."""

import pytest

from gluon_car import UserError
from gluon_car.base.cuda import Device, parse_device, parse_devices


@pytest.mark.parametrize(
    ("text", "expected"),
    [("auto", "auto"), ("cpu", "cpu0"), ("gpu", "gpu0"), ("gpu12", "gpu12"), (" GPU:1", "gpu1")],
)
def test_parse_device_normalizes_name(text, expected):
    assert str(parse_device(text)) == expected


@pytest.mark.parametrize("text", ["", "tpu", "gpu-1", "gpus", "auto0", "gpu0,gpu1"])
def test_parse_device_rejects_invalid_name(text):
    with pytest.raises(UserError, match=f"device must be auto, cpu or gpuN .* got '{text}'"):
        parse_device(text)


def test_parse_devices_preserves_order():
    assert parse_devices("gpu1, gpu:0") == [Device("gpu", 1), Device("gpu", 0)]
    assert parse_devices("auto") == [Device("auto")]


@pytest.mark.parametrize(
    ("text", "message"), [("gpu,gpu0", "lists a device twice"), ("auto,cpu", "cannot combine auto")]
)
def test_parse_devices_rejects_invalid_list(text, message):
    with pytest.raises(UserError, match=message):
        parse_devices(text)
