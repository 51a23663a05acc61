"""`embed`, and the vector formats of `retrieval`."""

import numpy as np
import pytest

from gluon_car import Model, UserError, embed, retrieval
from tests.support.helpers import write_shape


def test_npz_has_one_descriptor_per_readable_shape(trained_run, tmp_path):
    paths = [
        write_shape(tmp_path / "shapes" / name, seed=seed)
        for seed, name in enumerate(["a.off", "é.off"])
    ]
    (tmp_path / "shapes/b.off").write_text("OFF\n3 1 0\n")
    output_path = tmp_path / "descriptors.npz"
    for _ in range(2):  # its own output is replaced without `force`
        result = embed(tmp_path / "shapes", trained_run, output_path, precision="float32")
    assert [error.name for error in result.errors] == [str(tmp_path / "shapes/b.off")]
    arrays, model = np.load(output_path), Model(trained_run, precision="float32")
    assert arrays["paths"].tolist() == list(map(str, paths))
    np.testing.assert_allclose(arrays["descriptors"], list(map(model.embed, paths)), atol=1e-4)
    np.savez(output_path, paths=["the user's own"])
    with pytest.raises(UserError, match="force"):
        embed(paths, trained_run, output_path)


def test_curves_are_written_as_pdf_without_overwriting_user_files(
    trained_run, dataset_directory, tmp_path
):
    for _ in range(2):
        retrieval(trained_run, dataset_directory, out=tmp_path, plot_format="pdf")
    for average in ("micro", "macro"):
        assert (tmp_path / f"pr_{average}.pdf").read_bytes().startswith(b"%PDF")
        assert (tmp_path / f"pr_{average}.png").exists()
    (tmp_path / "pr_micro.svg").write_text("<svg/>")
    with pytest.raises(UserError, match=r"pr_micro\.svg"):
        retrieval(trained_run, dataset_directory, out=tmp_path, plot_format="svg")
