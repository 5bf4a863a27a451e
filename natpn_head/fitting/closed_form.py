"""The default recipe: convex decoders and closed-form densities, cross-fitted."""

import math
from dataclasses import replace

from torch import Tensor

from natpn_head.families import Family
from natpn_head.fitting.cross_fitting import cross_fit_evidence
from natpn_head.fitting.decoder import Design, fit_decoders
from natpn_head.fitting.folds import Folds, make_folds
from natpn_head.fitting.recipe import Candidate, Recipe
from natpn_head.fitting.spread import fit_lift_and_spread, fit_spread
from natpn_head.network import PosteriorNetwork

# A fitted head is sure of its own rows. At this temperature all of them still give a gradient.
SOFTENING = 4.0


class ClosedForm(Recipe):
    def folds(self) -> Folds:
        return make_folds(self.sample, self.labels.per_position, self.context.random)

    def candidates(self, families: list[Family], folds: Folds) -> list[Candidate]:
        sample, table, scored = self.sample, self.sample.table, folds.scored
        design = Design(sample)
        fitted = [fit_decoders(f, design, sample, folds, self.context.random) for f in families]
        del design
        evidence, log_evidence = cross_fit_evidence(sample, folds, fitted[0], self.context)
        labelled, candidates = (table.labelled & folds.held)[scored], []
        for family, decoders in zip(families, fitted, strict=True):
            outputs, log_loss, level = decoders.outputs[scored], 0.0, 0.0
            rows = (outputs[labelled], table.targets[scored][labelled])
            if self.context.settings.budget == "calibrated":
                if labelled.any():
                    level, log_loss = fit_lift_and_spread(family, *rows, log_evidence[labelled])
                level += float(family.log_prior_evidence)
            elif labelled.any():
                relative = log_evidence[labelled] - family.log_prior_evidence
                log_loss = fit_spread(family, *rows, relative)
            own = evidence.replace(offset=evidence.offset + level)
            network = PosteriorNetwork(table.latent.shape[1], family, None, decoders.final, own)
            candidates.append(Candidate(network, outputs, log_evidence + level, log_loss))
        return candidates

    def around(self, trained: PosteriorNetwork, folds: Folds) -> Candidate:
        spread = trained.family.log_spread
        (candidate,) = self.candidates([trained.family], folds)
        trained.family.log_spread, trained.evidence = spread, candidate.network.evidence
        rows = self.sample.table.take(folds.scored)
        outputs = trained.decode(rows.latent, rows.logits).detach()
        return replace(candidate, network=trained, outputs=outputs)

    def start_joint(self, parts: Tensor) -> PosteriorNetwork:
        """A head that already fits the frozen latents, so that early gradients do not wreck them."""
        frozen = replace(self, sample=self.trained_on(parts))
        network = frozen.best(frozen.folds()).network
        if network.family.tempered and self.sample.table.logits is None:
            network.family.log_spread += math.log(SOFTENING)
        return network
