"""A gsplat training loop with gsplat's own densification, as Mip-Splatting and with no GPU.

Only the lines marked "ours" differ from a program for gsplat.
"""

import math

import torch
from gsplat import DefaultStrategy
from torch import Tensor

from aa_gaussians import Camera
from aa_gaussians.gsplat import rasterization, sampling_rates  # ours

SIDE = 48
RATES = {"means": 4e-3, "quats": 5e-3, "scales": 2e-2, "opacities": 5e-2, "colors": 5e-2}


def capture(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Stands in for a dataset: the cameras and photos of a rainbow knot."""
    t = torch.linspace(0, 2 * math.pi, 400)
    knot = torch.stack([t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos(), (3 * t).sin()]).T
    colors = 0.5 + 0.5 * torch.stack([(5 * t + phase).sin() for phase in (0, 2, 4)]).T
    angles = [2 * math.pi * i / count for i in range(count)]
    eyes = [(3 * math.sin(a), math.cos(3 * a), 3 * math.cos(a)) for a in angles]
    cameras = [Camera.look_at(eye, (0, 0, 0), (0, -1, 0), SIDE, SIDE, SIDE) for eye in eyes]
    viewmats, Ks = torch.stack([c.viewmat for c in cameras]), torch.stack([c.K for c in cameras])
    shapes = (torch.ones(400, 4), torch.full((400, 3), 0.05), torch.full((400,), 0.9))
    return viewmats, Ks, rasterization(knot / 3, *shapes, colors, viewmats, Ks, SIDE, SIDE)[0]


def main(steps: int = 400, count: int = 100, threshold: float = 2e-3) -> tuple[int, float]:
    """The number of Gaussians that `count` grow to, and the PSNR of a view that is held out."""
    torch.manual_seed(0)
    viewmats, Ks, photos = capture(17)
    params = torch.nn.ParameterDict(
        {
            "means": 2 * torch.rand(count, 3) - 1,
            "quats": torch.randn(count, 4),
            "scales": torch.full((count, 3), math.log(0.1)),
            "opacities": torch.zeros(count),
            "colors": torch.zeros(count, 3),
        }
    )
    optimizers = {name: torch.optim.Adam([params[name]], lr) for name, lr in RATES.items()}
    schedule = {"refine_start_iter": 40, "refine_every": 50, "refine_stop_iter": steps * 2 // 3}
    strategy = DefaultStrategy(absgrad=True, grow_grad2d=threshold, **schedule)
    state = strategy.initialize_state(scene_scale=3.0)

    def draw(view: int) -> tuple[Tensor, Tensor, dict]:
        shapes = (params["means"], params["quats"], params["scales"].exp())
        looks = (params["opacities"].sigmoid(), params["colors"].sigmoid())
        camera = (viewmats[view, None], Ks[view, None], SIDE, SIDE)
        ours = {"rasterize_mode": "mip", "sampling_rates": state["rates"]}
        return rasterization(*shapes, *looks, *camera, packed=False, absgrad=True, **ours)

    for step in range(steps):
        if step % 100 == 0:  # ours: the strategy splits and prunes any tensor in its state
            state["rates"] = sampling_rates(params["means"], viewmats[1:], Ks[1:], SIDE, SIDE)
        view = 1 + 7 * step % 16
        image, _, info = draw(view)
        strategy.step_pre_backward(params, optimizers, state, step, info)
        (image[0] - photos[view]).abs().mean().backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        strategy.step_post_backward(params, optimizers, state, step, info)
    return len(params["means"]), -10 * (draw(0)[0][0] - photos[0]).square().mean().log10().item()


if __name__ == "__main__":
    print("{} Gaussians draw a new view at {:.1f} dB.".format(*main()))
