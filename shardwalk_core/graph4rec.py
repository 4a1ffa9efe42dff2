"""Translates a config in Graph4Rec's style, which is one with `model_type`, into ours."""

from collections.abc import Callable, Collection
from typing import Any

from shardwalk_core.errors import UserError, excerpt, nearest_hint
from shardwalk_core.schema import Relation, directions_of
from shardwalk_core.settings import Config

_LAYERS = ("LightGCNConv", "GraphSageSumConv", "GraphSageMeanConv", "GATConv", "GINConv")
_WITHOUT_EFFECT = {
    *("dataset_type", "collatefn", "sage_mode", "num_nodes", "num_workers", "lazy_mode"),
    *("batch_node_size", "batch_pair_size", "pair_stream_shuffle_size", "files2saved"),
    *("log_steps", "save_steps", "hidden_size", "sage_act", "res_alpha", "interact_mode"),
    *("infer_sample_num_list", "sage_layer_type", "slots", "nfeat_info"),
}


def translate_keys(
    document: dict[str, Any], overridden: Collection[str], place_of: Callable[[str], str]
) -> tuple[dict[str, Any], list[str]]:
    """Returns our keys, and what the user should know. A key from `--set` is meant for us."""
    given = {key: value for key, value in document.items() if value is not None}
    model = given.get("model") or _model(given, place_of)
    defaults = {"model": model, "symmetry": "false", "output_format": "graph4rec"}
    is_sage = str(given["model_type"]).lower() == "sagemodel"
    idle, notices = given.keys() & _WITHOUT_EFFECT, []
    if is_sage and model == "lightgcn":
        defaults["positives"] = "walks"
    elif "sample_num_list" in given and "model" not in given:
        idle.add("sample_num_list")
    if "lr" in given and "lr" not in overridden:
        idle.add("lr")
        notices.append(
            "lr is ignored, because Graph4Rec's rates are far too low for this optimiser. "
            "To choose one, pass --set lr=VALUE."
        )
    if given.get("slots"):
        notices.append("node features (slots) are not supported, so only the edges are trained on.")
    if listed := sorted(idle - {"lr"} - ({"sage_layer_type"} if is_sage else set())):
        notices.append(f"these keys have no effect: {', '.join(listed)}.")

    known = {*Config.__struct_fields__, *_WITHOUT_EFFECT}
    # Graph4Rec takes any key, so its users' configs hold some for their own scripts.
    unknown = [key for key in document if key not in known and key not in overridden]
    if unknown:
        names = ", ".join(excerpt(key) for key in unknown[:20])
        hint = nearest_hint(unknown[0], known)
        notices.append(f"these are no keys, and are ignored: {names}. " + hint * hint.endswith("?"))
    dropped = idle | set(unknown)
    return defaults | {key: value for key, value in given.items() if key not in dropped}, notices


def repair_relations(config: Config) -> dict[str, str]:
    """New names for relations that the metapaths call otherwise, where just one repair fits.

    Graph4Rec's samples declare u2buy2t, and walk u2buy2i.
    """
    try:
        declared = [Relation.parse(name) for name in config.etype2files]
        steps = {Relation.parse(s.strip()) for path in config.meta_path for s in path.split("-")}
    except UserError:
        return {}  # The schema's check says where.
    missing = steps - set(directions_of(declared, config.symmetry))
    fits = {
        (old, new)
        for old in declared
        if not steps & set(directions_of([old], config.symmetry))
        for new in directions_of(list(missing), config.symmetry)
        if new.verb == old.verb and (new.source == old.source or new.destination == old.destination)
    }
    renamed = dict(fits)
    covered = [step for new in renamed.values() for step in directions_of([new], config.symmetry)]
    if len(renamed) < len(fits) or len(set(covered)) < len(covered) or missing - set(covered):
        return {}
    return {str(old): str(new) for old, new in sorted(renamed.items())}


def _model(given: dict[str, Any], place_of: Callable[[str], str]) -> str:
    kind = str(given["model_type"])
    if kind.lower() == "walkbasedmodel":
        return "metapath2vec" if given.get("meta_path") else "deepwalk"
    if kind.lower() != "sagemodel":
        hint = nearest_hint(kind, ["WalkBasedModel", "SageModel"])
        raise UserError(place_of("model_type"), f"model_type is {excerpt(kind)}", hint)
    layer = str(given.get("sage_layer_type", "GraphSageSumConv"))
    if layer.lower() == "lightgcnconv":
        return "lightgcn"
    place = place_of("sage_layer_type" if "sage_layer_type" in given else "model_type")
    if layer.lower() not in map(str.lower, _LAYERS):
        raise UserError(place, f"sage_layer_type is {excerpt(layer)}", nearest_hint(layer, _LAYERS))
    cause = f"SageModel with {layer} is not supported"
    raise UserError(place, cause, "Use `sage_layer_type: LightGCNConv`, or WalkBasedModel.")
