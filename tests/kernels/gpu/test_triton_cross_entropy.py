import pytest
import torch
import torch.nn.functional as F
from op_checks import LAYOUTS, assert_matches
from triton_checks import DEVICE, DTYPES, assert_agrees, normal, on_triton, watch  # noqa: F401

from longzoo.kernels.cross_entropy import cross_entropy, gpu, head, linear_cross_entropy
from longzoo.kernels.cross_entropy.options import Options

EVERYTHING = {"label_smoothing": 0.2, "z_loss": 0.01, "logit_scale": 0.7, "softcap": 4.0}


def inputs(rows, classes, dtype=torch.float32):
    target = torch.randint(classes, (rows,))
    target[1], target[-1] = -100, classes - 1
    return {"logits": 3 * normal(rows, classes, dtype=dtype), "target": target}


@pytest.mark.parametrize("classes", [2, 17, 50, 100, 256, 257, 1000, 2000, 4096, 9001])
def test_every_tiling_against_torch(classes):
    def expected(logits, target):
        return F.cross_entropy(logits, target, reduction="none", label_smoothing=0.1)

    ours = on_triton(cross_entropy, reduction="none", label_smoothing=0.1)
    assert_matches(ours, expected, inputs(5, classes), "sliced")


@pytest.mark.parametrize("options", [{}, EVERYTHING, {"softcap": 1e4}, *({k: v} for k, v in EVERYTHING.items())])
def test_options(options):
    assert_agrees(cross_entropy, inputs(19, 300), **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_types_and_layouts(dtype, layout):
    assert_agrees(cross_entropy, inputs(3, 4104, dtype), layout, reduction="none", **EVERYTHING)


def test_a_first_block_of_minus_infinity_and_nan_in_an_ignored_row():
    tensors = inputs(3, 5000)
    tensors["logits"][:, :4500], tensors["logits"][1], tensors["target"][0] = -torch.inf, torch.nan, 4700
    assert_agrees(cross_entropy, tensors)


def test_backward_in_place():
    def overwriting(logits, target, backend):
        return cross_entropy(logits * 1, target, inplace_backward=True, reduction="none", backend=backend)

    assert_agrees(overwriting, inputs(4, 4200))


def test_a_label_out_of_range_gives_nan_and_is_not_read():
    target = torch.tensor([3, 5, -1, 2**40], device=DEVICE)
    loss, _ = gpu.forward(normal(4, 5).to(DEVICE), target, Options(-100, 0.0, 0.0, 1.0, 0.0))
    assert loss.isnan().tolist() == [False, True, True, True]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_form_in_several_blocks(monkeypatch, dtype, reduction):
    monkeypatch.setattr(head, "block_rows", lambda *_: 8)
    tensors = {"hidden": normal(21, 12, dtype=dtype), "weight": normal(70, 12, dtype=dtype) / 4}
    tensors |= {"bias": normal(70, dtype=dtype), "target": inputs(21, 70)["target"], "token_weights": torch.rand(21)}
    assert_agrees(linear_cross_entropy, tensors, "sliced", dtype, reduction=reduction, **EVERYTHING)
