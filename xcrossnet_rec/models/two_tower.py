"""A two-tower model, whose user tower is an MLP on the user's columns and mean item."""

from torch import Tensor, nn
from torch.nn.functional import gelu

from xcrossnet_rec.layers.sequential import Drop, causal_mask, keep_all
from xcrossnet_rec.models.retriever import UserTower


class TwoTower(UserTower):
    reads_user_id = True

    def __init__(self, settings: UserTower.Settings, width: int) -> None:
        super().__init__(settings, width)
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(
        self,
        items: Tensor,
        positions: Tensor,
        ages: Tensor,
        profiles: Tensor,
        drop: Drop = keep_all,
    ) -> Tensor:
        means = causal_mask(positions).to(items.dtype) @ items / (positions + 1)[:, :, None]
        values = drop(self.first_norm(means + profiles))
        return self.last_norm(values + drop(self.narrow(gelu(self.widen(values)))))
