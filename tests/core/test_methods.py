"""The table of traits, and what is built on it."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest

from aa_gaussians import Method, render
from aa_gaussians.check import awkward_camera, psnr, random_scene
from aa_gaussians.method import TRAITS, Traits
from aa_gaussians.native import backend
from aa_gaussians.rendering import reference


def test_the_traits_the_kernels_and_the_reference_name_the_same_policies():
    flags = (True, False)
    methods = [
        Method(name, sort_per_pixel=sort, evaluate_3d=rays)
        for name, sort, rays in itertools.product(TRAITS, flags, flags)
    ]
    used = {m.policy(lens) for m in methods for lens in ("pinhole", "fisheye") if m.draws(lens)}
    assert used == set(backend.load("portable").POLICIES) == set(reference.POLICIES)


def test_a_method_without_kernels_is_not_drawn_as_another(monkeypatch):
    monkeypatch.setitem(TRAITS, "new", Traits("new"))
    with pytest.raises(ValueError, match="no kernels for the policy 'new'"):
        render(random_scene(5, 0), awkward_camera(), "new")


@pytest.mark.parametrize("name", TRAITS)
def test_the_near_plane_cuts_as_in_the_reference(main_device, name):
    scene, camera = random_scene(60, 0), replace(awkward_camera(24, 20), near=3.2)
    image = render(scene.to(main_device), camera, name)
    assert psnr(image.rgb, reference.render(scene, camera, name).rgb) >= TRAITS[name].least_psnr
    assert image.depth[image.alpha > 0].min() > 3.2
    assert psnr(image.rgb, render(scene.to(main_device), replace(camera, near=0.01), name).rgb) < 30


def test_importing_the_package_leaves_torch_for_later():
    program = "import sys; from aa_gaussians import Method; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
