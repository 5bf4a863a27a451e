"""`save_pretrained` and `push_to_hub`."""

import warnings
from contextlib import suppress
from pathlib import Path

from natpn_head.backends import OnnxBackbone
from natpn_head.encoding.encoder import Backbone
from natpn_head.saving import hub, schema
from natpn_head.saving.backbone import describe_backbone
from natpn_head.saving.card import model_card
from natpn_head.saving.folder import Writer, writing
from natpn_head.saving.states import describe_head, describe_memory
from natpn_head.verbs.scorers import OneScorer, Scorer


def save(scorer: Scorer, path: Path) -> None:
    """Writes a head, a model or an ensemble as a folder."""
    scorer.check_weights(tolerates_stale=True)
    for member in scorer.members:
        _export_ahead(member)
    with writing(path) as writer:
        members = [_describe(member, writer) for member in scorer.members]
        saved: schema.Saved = members[0]
        if not isinstance(scorer, OneScorer):
            (calibration,), file = writer.add_records("calibration", calibration=scorer.calibration)
            saved = schema.Ensemble(members[0].task, members, calibration, file)
        writer.commit(saved, model_card(saved, scorer.family.name, scorer.guarantees()))


def push_to_hub(scorer: Scorer, name: str, private: bool, token: str | bool | None) -> str:
    scorer.check_weights(tolerates_stale=True)  # before a repository is made
    with hub.pushing(name, private, token) as push:
        save(scorer, push.folder)
        return push.commit()


def _export_ahead(scorer: OneScorer) -> None:
    """Stores the graphs that a text head's `predict` needs beyond those of `fit`, for a quick start."""
    encoder = scorer.encoder
    if isinstance(encoder, OnnxBackbone) and not encoder.shifts_matter() and not scorer.staleness:
        # Made-up inputs need not suit every model.
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            scorer.warm_up(encoder.adapter.made_up_inputs())


def _describe(scorer: OneScorer, writer: Writer) -> schema.Head | schema.Model:
    """Stages one member's files, and gives its entry in the manifest."""
    state, encoder = scorer.state, scorer.encoder
    head, file = describe_head(state, writer)
    memory = describe_memory(state.memory, writer)
    fields = (scorer.task, vars(scorer.config), bool(scorer.staleness), head, file, memory)
    if not isinstance(encoder, Backbone):
        return schema.Head(*fields)
    is_tuned = state.is_tuned or scorer.staleness.latents_moved
    backend = encoder.runtime.name if isinstance(encoder, OnnxBackbone) else "torch"
    return schema.Model(*fields, describe_backbone(encoder.adapter, writer, is_tuned), backend)
