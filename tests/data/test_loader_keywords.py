"The loaders declare their keywords, and suggest one for an unknown keyword."
import inspect
import typing

import pytest

from fastdiffusion.all import DiffusionDataLoaders

METHOD_NAMES = ['from_folder', 'from_df', 'from_arrays', 'from_tensors', 'from_idx', 'from_name', 'from_source']


@pytest.mark.parametrize('method_name', METHOD_NAMES)
def test_typed_dict_matches_signature(method_name):
    "A type checker reads the TypedDict, and a notebook reads the signature."
    method = getattr(DiffusionDataLoaders, method_name)
    options, = typing.get_args(method.__annotations__['kwargs'])
    parameters = inspect.signature(method).parameters.values()
    assert options.__annotations__ == {each.name: each.annotation for each in parameters
                                       if each.kind == each.KEYWORD_ONLY}


@pytest.mark.parametrize('method_name', [*METHOD_NAMES, 'from_images'])
def test_unknown_keyword_raises_before_reading(method_name):
    with pytest.raises(TypeError, match=rf"{method_name}\(\) .* 'batch_size'\. Did you mean 'bs'\?"):
        getattr(DiffusionDataLoaders, method_name)('missing', batch_size=8)


@pytest.mark.parametrize('keyword, expected', [
    ('label', 'labels'), ('val_pct', 'valid_pct'), ('img_size', 'size'), ('transforms', 'batch_tfms')])
def test_close_spelling_is_suggested(keyword, expected):
    with pytest.raises(TypeError, match=f"Did you mean '{expected}'"):
        DiffusionDataLoaders.from_folder('missing', **{keyword: 1})


def test_unrelated_keyword_has_no_suggestion():
    with pytest.raises(TypeError, match=r"'num_workers'\.$"): DiffusionDataLoaders.from_folder('missing', num_workers=2)
