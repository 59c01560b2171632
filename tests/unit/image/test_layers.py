from typing import get_args

from msgspec import structs

from envbuild.image.layers import (
    BUILD_TOOLS,
    IMAGE_LAYERS,
    NVCC,
    Stage,
    select_build_only_layers,
    select_image_layers,
)
from envbuild.model.lock import Layer


def test_every_layer_that_a_lock_can_name_has_a_type():
    assert set(get_args(Layer)) <= {layer.name for layer in (*IMAGE_LAYERS, BUILD_TOOLS)}


def test_the_layers_are_listed_in_the_order_of_their_stages():
    positions = [list(Stage).index(layer.stage) for layer in IMAGE_LAYERS]
    assert positions == sorted(positions)


def test_nvcc_is_in_the_image_only_with_devel(sample_lock):
    lock = structs.replace(sample_lock, compiler=sample_lock.conda[:1])
    assert NVCC not in [layer.type for layer in select_image_layers(lock)]
    assert [layer.type for layer in select_build_only_layers(lock)] == [NVCC]
    devel_lock = structs.replace(lock, devel=True)
    assert NVCC in [layer.type for layer in select_image_layers(devel_lock)]
    assert select_build_only_layers(devel_lock) == ()


def test_only_conda_packages_of_the_users_add_layers_and_keep_pythons(sample_lock):
    extra = structs.replace(sample_lock.conda[0], name="ffmpeg", layer="packages", requested=True)
    lock = structs.replace(sample_lock, conda=(*sample_lock.conda, extra))
    before = {layer.name: layer.digest for layer in select_image_layers(sample_lock)}
    after = {layer.name: layer.digest for layer in select_image_layers(lock)}
    assert after.keys() - before.keys() == {"conda_packages", "activation"}
    assert before.items() <= after.items()
