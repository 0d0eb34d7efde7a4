"""Each patch or private use of nerfstudio, with its reason and a test of what it relies on."""


class HostChanged(RuntimeError):
    """nerfstudio no longer works as one of these modules expects."""

    def __init__(self, expectation: str) -> None:
        super().__init__(
            f"aa-gaussians expects that {expectation}, and this nerfstudio differs. "
            "Install nerfstudio 1.1.5, and please report this."
        )
