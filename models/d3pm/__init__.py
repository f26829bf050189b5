"""D3PM: discrete diffusion over bytes."""

from .denoiser import D3PM, D3PMConfig
from .process import Diffusion
from .sampling import Template, denoise

__all__ = ["D3PM", "D3PMConfig", "Diffusion", "Template", "denoise"]
