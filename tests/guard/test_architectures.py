import pytest

architectures = pytest.importorskip("architectures")


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "vit", "timm mobilevit_xxs", "bert", "llama", "t5"])
def test_a_real_model_has_no_findings_and_is_unchanged(name):
    assert architectures.findings_on(name, batch_sizes=(2, 3)) == []
