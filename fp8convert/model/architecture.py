"""The counts and sizes in a model's config. Each is None where the config does not give it."""

from dataclasses import dataclass

from fp8convert.checkpoint.documents import Document
from fp8convert.model.names import layer_of

NESTED = ("text_config", "llm_config")  # where a multimodal model keeps its decoder's config


@dataclass(frozen=True)
class Architecture:
    model_type: str | None
    layers: int | None
    experts: int | None
    hidden: int | None
    heads: int | None
    kv_heads: int | None
    tied: bool | None  # whether the head shares the embedding

    @classmethod
    def of(cls, config: Document) -> "Architecture":
        nested = (config[key] for key in NESTED if isinstance(config.get(key), dict))
        text: Document = next(nested, {})
        keys = config | text

        def count(*names: str) -> int | None:
            # Of two keys for one count, a trainer may have left the larger behind.
            found = [keys[n] for n in names if type(keys.get(n)) is int and keys[n] > 0]
            return min(found, default=None)

        model_type, heads = config.get("model_type"), count("num_attention_heads")
        tied = (text | config).get("tie_word_embeddings")
        return cls(
            model_type if isinstance(model_type, str) else None,
            layers=count("num_hidden_layers", "num_layers", "num_layers_per_stack"),
            experts=count("n_routed_experts", "num_local_experts", "num_experts"),
            hidden=count("hidden_size"),
            heads=heads,
            kv_heads=count("num_key_value_heads") or heads,
            tied=tied if isinstance(tied, bool) else None,
        )

    def is_mtp(self, name: str) -> bool:
        """Whether a decoder's tensor belongs to a multi-token-prediction layer."""
        if ".mtp." in f".{name}":
            return True
        return self.layers is not None and (layer_of(name) or 0) >= self.layers
