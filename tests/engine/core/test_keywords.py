import pytest

from pelton_engine.core.checker import SamplingParams
from pelton_engine.options import EngineOptions


@pytest.mark.parametrize(
    ("kind", "keyword", "words"),
    [
        (EngineOptions, "tensor_parallel_size", "did you mean 'tensor_parallel'"),
        (SamplingParams, "temprature", "did you mean 'temperature'"),
        (SamplingParams, "xyz", "unexpected keyword argument 'xyz'"),
    ],
)
def test_a_misspelt_keyword_gets_the_nearest_field(kind, keyword, words):
    with pytest.raises(TypeError, match=words):
        kind(**{keyword: 1})
