import pytest

architectures = pytest.importorskip("architectures")


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "vit", "timm mobilevit_xxs", "bert", "llama", "t5"])
def test_a_real_model_has_no_findings_and_is_unchanged(name):
    assert architectures.findings_on(name, batch_sizes=(2, 3)) == []


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("name", ["vit", "bert", "llama"])
def test_the_batch_is_followed_to_a_faulty_head(name, changed):
    assert architectures.catches_a_faulty_head(name, changed)
