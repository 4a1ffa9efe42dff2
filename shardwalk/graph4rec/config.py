"""Translates a config in Graph4Rec's style, which is one with `model_type`, into ours."""

from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from shardwalk.config.schema import Relation, directions_of
from shardwalk.config.settings import Config
from shardwalk.errors import UserError, excerpt, nearest_hint

_LAYERS = {
    "LightGCNConv": "lightgcn",
    "GraphSageSumConv": "graphsage",
    "GraphSageMeanConv": "graphsage",
    "GATConv": "gat",
    "GINConv": "gin",
}
_WITHOUT_EFFECT = {
    *("dataset_type", "collatefn", "sage_mode", "num_nodes", "num_workers", "lazy_mode"),
    *("batch_node_size", "batch_pair_size", "pair_stream_shuffle_size", "files2saved"),
    *("log_steps", "save_steps", "hidden_size", "sage_act", "interact_mode"),
    *("infer_sample_num_list", "sage_layer_type", "nfeat_info"),
}


def translate_keys(
    document: dict[str, Any], overridden: Collection[str], place_of: Callable[[str], str]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the settings in our keys, and warnings. A key from `--set` is taken as ours."""
    given = {key: value for key, value in document.items() if value is not None}
    model = given.get("model") or _model(given, place_of)
    defaults = {"model": model, "symmetry": "false", "output_format": "graph4rec"}
    is_sage = str(given["model_type"]).lower() == "sagemodel"
    ignored, notices = given.keys() & _WITHOUT_EFFECT, []
    if is_sage:
        defaults["positives"] = "walks"
        # Its LightGCNConv is a plain sum, which is far larger than our normalised one.
        ignored |= given.keys() & {"res_alpha"} - {*overridden} if model == "lightgcn" else set()
    elif "model" not in given:
        ignored |= given.keys() & {"sample_num_list", "res_alpha"}
    # Graph4Rec loads no features unless this names them.
    if given.get("slots") and not given.get("nfeat_info") and "slots" not in overridden:
        ignored.add("slots")
    if "lr" in given and "lr" not in overridden:
        ignored.add("lr")
        notices.append(
            "lr is ignored, because Graph4Rec's rates are far too low for this optimiser. "
            "To choose one, pass --set lr=VALUE."
        )
    translated = {"lr", "nfeat_info", *(("sage_layer_type", "interact_mode") if is_sage else ())}
    if listed := sorted(ignored - translated):
        notices.append(f"these keys have no effect: {', '.join(listed)}.")

    known = {*Config.__struct_fields__, *_WITHOUT_EFFECT}
    # Graph4Rec takes any key, so its users' configs hold some for their own scripts.
    unknown = [key for key in document if key not in known and key not in overridden]
    if unknown:
        names = ", ".join(excerpt(key) for key in unknown[:20])
        hint = nearest_hint(unknown[0], known)
        notices.append(f"these are no keys, and are ignored: {names}. " + hint * hint.endswith("?"))
    dropped = ignored | set(unknown)
    return defaults | {key: value for key, value in given.items() if key not in dropped}, notices


def repair(config: Config, notices: list[str]) -> Config:
    """Mends the mistakes that Graph4Rec lets pass, and adds a notice for each."""
    renamed = _new_names(config)
    notices += [f"{old} is read as {new}, as meta_path has it." for old, new in renamed.items()]
    changes = {
        key: {renamed.get(name, name): value for name, value in getattr(config, key).items()}
        for key in ("etype2files", "columns", "where", "format")
    }
    if config.eval and config.eval.etype in renamed:
        config = replace(config, eval=replace(config.eval, etype=renamed[config.eval.etype]))
    config = replace(config, **changes)
    types = {end for name in config.etype2files for end in name.split("2")}
    if unused := sorted(config.ntype2files.keys() - types):
        notices.append(f"no relation has the node type {', '.join(unused)}, so it is left out.")
    return replace(config, ntype2files={k: v for k, v in config.ntype2files.items() if k in types})


def _new_names(config: Config) -> dict[str, str]:
    """Returns new names for relations that the metapaths misname, if just one repair fits.

    Graph4Rec's own samples need this: they declare u2buy2t, and walk u2buy2i.
    """
    try:
        declared = [Relation.parse(name) for name in config.etype2files]
        steps = {Relation.parse(s.strip()) for path in config.meta_path for s in path.split("-")}
    except UserError:
        return {}  # The schema's check reports this, with the line.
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
    models = {name.lower(): model for name, model in _LAYERS.items()}
    if layer.lower() not in models:
        cause = f"sage_layer_type is {excerpt(layer)}"
        raise UserError(place_of("sage_layer_type"), cause, nearest_hint(layer, _LAYERS))
    return "gatne" if str(given.get("interact_mode")).lower() == "gatne" else models[layer.lower()]
