"""What sets one gradient model apart from another, as facts that can be read without torch."""

from dataclasses import dataclass, field

from shardwalk.config.settings import Config
from shardwalk.models.walks import WalkStyle


@dataclass(frozen=True)
class Architecture:
    """An encoder, and what planning and the memory estimate need to know about it."""

    encoder: str
    """The torch module, as `file:Class` in the `encoders` folder."""
    activations: int = 0
    """The rows that it keeps for the backward pass, for each node of each layer."""
    is_decoupled: bool = False
    """Whether it propagates by one fixed matrix, and so can do that for the whole graph at once."""
    has_edge_attention: bool = False
    is_walk_model: bool = False
    """Whether it stands in for skip-gram: it then has no layers, and always trains on walks."""
    walks: WalkStyle = field(default_factory=WalkStyle)

    def training_walks(self, config: Config) -> WalkStyle | None:
        """Return the walks whose pairs it trains on, or None if it trains on edges."""
        return self.walks if self.is_walk_model or config.positives == "walks" else None

    def takes_catalogues(self, config: Config) -> bool:
        """Tell whether `features` feeds the encoder. It must be neural, and node files go first."""
        return bool(config.features and self.activations and not config.has_features)

    def takes_features(self, config: Config) -> bool:
        return config.has_features or self.takes_catalogues(config)

    def exports_without_torch(self, config: Config) -> bool:
        """Tell whether the model has no dense weights, so that propagation is all it does."""
        return self.is_decoupled and not self.activations and not config.has_features
