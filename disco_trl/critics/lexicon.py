"""Ask the scorers about tokens alone, so that a critic knows the worth of words that no sample has held."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..devices import upload
from ..ebm.records import Completions, Scored
from ..ebm.scoring import scorer_columns
from ..ebm.target import Target
from ..lm.model import LanguageModel
from ..scorers.calling import ScorerError, without_retries
from ..scorers.grading import grades
from .survey import survey

# The default budget for each scorer. A classifier's twist came about as near to p as with 5,000 calls and no guesses.
CALLS = 1024
_ROUNDS, _MOST_CALLS = 4, 4096
# A token's log-probability and this many times its guessed score decide which is asked about next.
_GREED = 10.0
# Of the kernel ridge regression on embeddings, and the width that they are projected to.
_SHARPNESS, _RIDGE, _WIDTH = 1.5, 0.3, 256
# Scores that explain less of the outcomes' variance than this are dropped.
_USEFUL = 0.04
# Explaining this share of what a rival does counts as a tie.
_NEARLY = 0.9
_NO_LOGS = {"log_metric": lambda name, value: None, "log_extra": lambda column, values: None}


class Enquiry:
    """Scores the vocabulary for some of a target's columns, which are features or shares of a label.

    It asks about the likeliest tokens first, and guesses the rest from their embeddings. Later rounds ask about those
    guessed to matter most. A scorer whose answers do not explain the pool's outcomes is not asked again.

    Args:
        target: Its scorers are called with the pool's first prompt.
        names: The columns.
        pool: Samples to test the answers on.
        rivals: The share of each column's variance that is explained without asking.

    Attributes:
        calls: The most completions that any one scorer has been given.
    """

    def __init__(self, target: Target, names: list[str], pool: Scored, rivals: Tensor) -> None:
        self.target, self.names, self.pool, self.rivals = target, names, pool, rivals
        self.calls, self.directions = 0, directions(target, names, pool)

    def scores(self, budget: int, suspects: Tensor) -> Tensor:
        """`(vocabulary, names)`, from −1 to 1, where a usual token has 0. A column of no use is all 0.

        `suspects` are tokens to ask about in the first round. A budget as large as the vocabulary asks about all of it.
        """
        lm = self.target.reference
        size, useful = lm.network.vocabulary, torch.ones(len(self.names), dtype=torch.bool)
        shares = lm.world.run_models(lambda: None if lm.world.rank else _shares(lm, self.pool))[0]
        assert shares is not None
        if budget >= size:
            scores = _scaled(self._ask(torch.arange(size), useful), shares)
            return scores * self._useful(scores, last=True)
        with lm.world.whole():
            embeddings = _embeddings(lm, shares)
        each = min(budget, _MOST_CALLS) // _ROUNDS
        asked, answers = torch.zeros(0, dtype=torch.long), torch.zeros(0, len(self.names))
        priority = shares.log().index_fill(0, suspects[: each // 4], math.inf)
        for index in range(_ROUNDS):
            tokens = priority.index_fill(0, asked, -math.inf).topk(each).indices
            asked, answers = torch.cat([asked, tokens]), torch.cat([answers, self._ask(tokens, useful)])
            known = _scaled(answers, shares[asked])
            # Processes must agree to the last bit, whatever their hardware.
            guesses = lm.world.gather(lambda: _guesses(embeddings, asked, known))[0]  # noqa: B023
            scores, exact = guesses.index_copy(0, asked, known), torch.zeros_like(guesses).index_copy(0, asked, known)
            # If a list of words explains the outcomes about as well, guesses would only add words that are not on it.
            listed = ((answers == 0) | (answers == 1)).all(0)
            scores = torch.where(listed & (self._explained(exact) >= _NEARLY * self._explained(scores)), exact, scores)
            useful &= self._useful(scores, last=index == _ROUNDS - 1)
            if not useful.any():
                break
            # A rare target rests on words that are rare too, so half a round goes by the guess alone.
            hopes = (guesses * self.directions)[:, useful].amax(1).index_fill(0, asked, -math.inf)
            priority = shares.log() + _GREED * guesses[:, useful].abs().amax(1)
            priority[hopes.topk(each // 2).indices] = math.inf
        return scores * useful

    def _explained(self, scores: Tensor) -> Tensor:
        return explained(scores, self.pool, self.target.values(self.pool, self.names))

    def _useful(self, scores: Tensor, last: bool) -> Tensor:
        """The first answers need only show promise. If the pool's outcomes are all alike, nothing else is known."""
        alike = self.target.values(self.pool, self.names).std(0, correction=0) == 0
        bar = (self.rivals * (_NEARLY if last else 0.5)).clamp(min=_USEFUL)
        return scores.any(0) & (alike | (self._explained(scores) >= bar))

    def _ask(self, tokens: Tensor, wanted: Tensor) -> Tensor:
        """`(tokens, names)`. A scorer that fails on a lone token gives 0 for all."""
        target, declared, world = self.target, self.target.declaration, self.target.reference.world
        own, extras = tokens[world.share(len(tokens))], {**target.scorer_extras, **_NO_LOGS}
        batch = Completions(self.pool.prompts[:1] * len(own), own[:, None], torch.ones_like(own))
        sources = [declared.indicators.get(name, (name,)) for name in self.names]

        def work() -> Tensor:
            answers, columns = torch.zeros(len(own), len(self.names)), scorer_columns(target.reference, batch)
            for name in dict.fromkeys(sources[place][0] for place in wanted.nonzero()[:, 0].tolist() if len(own)):
                places = [place for place, source in enumerate(sources) if source[0] == name]
                labels: Sequence[str] = [label for place in places for label in sources[place][1:]]
                try:
                    with without_retries():
                        found = grades(name, declared.features[name], columns, extras, labels)
                except ScorerError:
                    found = np.full((len(own), len(places)), math.nan)
                answers[:, places] = torch.from_numpy(found).float()
            return answers

        self.calls += len(tokens)
        answers = torch.cat(world.gather(work))
        failed = ~answers.isfinite().all(0)
        wanted &= ~failed
        return answers.masked_fill(failed, 0)


def directions(target: Target, names: list[str], pool: Scored) -> Tensor:
    """For each column, 1 if the target wants more of it than the pool has, −1 if less, and otherwise 0."""
    goals = torch.tensor([target.declaration.moments.get(name, (1.0, 1.0)) for name in names]).view(-1, 2)
    means = target.values(pool, names).float().mean(0)
    return (means.clamp(*goals.T) - means).sign()


def explained(scores: Tensor, batch: Completions, outcomes: Tensor) -> Tensor:
    """For each column, the adjusted R² of a quadratic in the largest, smallest and summed score in a sample."""
    held = scores[batch.ids].double() * batch.mask[..., None]
    linear = torch.stack([held.amax(1), held.amin(1), held.sum(1), torch.ones_like(held[:, 0])], 2).transpose(0, 1)
    first, second = torch.triu_indices(4, 4)
    terms, wanted = linear[..., first] * linear[..., second], outcomes.T[..., None].double()
    errors = wanted - terms @ torch.linalg.lstsq(terms, wanted, driver="gelsd").solution
    left = errors.square().sum((1, 2)) / max(len(batch) - len(first), 1) / outcomes.var(0)
    return (1 - left).nan_to_num(0, 0, 0).clamp(min=0).float() * (len(batch) > 4 * len(first))


def _scaled(answers: Tensor, shares: Tensor) -> Tensor:
    """Less the median token's, scaled to ±1 on each side, and squared.

    A few strong words decide a classifier. With scores linear in its log-odds, the twist was 0.1 nats farther from p.
    """
    ordered, order = answers.sort(0)
    middle = (shares[order].cumsum(0) < shares.sum() / 2).sum(0, keepdim=True).clamp(max=len(answers) - 1)
    centred = answers - ordered.gather(0, middle)

    def squared(side: Tensor) -> Tensor:
        # A freak, such as a token of 60 dashes, must not flatten the others.
        unit = torch.stack([own[own > 0].quantile(0.99) if own.any() else own.new_ones(()) for own in side.T])
        return (side / unit).clamp(max=1).square()

    return squared(centred.clamp(min=0)) - squared((-centred).clamp(min=0))


def _shares(lm: LanguageModel, pool: Completions) -> Tensor:
    """Each token's share of what the model would write after the pool's prefixes. None has 0."""
    batch = pool.spaced(max(8, 1024 * len(pool) // int(pool.lengths.sum())))
    offsets = lm.uniforms(len(batch), "lexicon")[:, : batch.ids.shape[1], 0]
    seen = survey(lm, batch, (torch.zeros(0, dtype=torch.long), offsets))
    size = lm.network.vocabulary
    shares = seen.options.cpu().flatten().long().bincount(seen.chances.cpu().flatten(), size)
    return shares / shares.sum() + 0.05 / size


@torch.no_grad()
def _embeddings(lm: LanguageModel, shares: Tensor) -> Tensor:
    """The input embeddings on the host, less the usual token's, at unit length."""
    network = lm.network
    table = (network.base.get_decoder() if network.is_encoder_decoder else network.base).get_input_embeddings()
    parts, projection = [], None
    for tokens in torch.arange(network.vocabulary).split(8192):
        rows = table(upload(tokens, network.device)).float()
        if rows.shape[1] > _WIDTH and projection is None:
            projection = torch.randn(rows.shape[1], _WIDTH, generator=torch.Generator().manual_seed(0))
            projection = upload(projection, rows.device)
        parts.append((rows if projection is None else rows @ projection).cpu())
    rows = torch.cat(parts)
    return normalize(rows - rows[shares.topk(min(len(rows), 4096)).indices].mean(0), dim=1)


def _guesses(embeddings: Tensor, asked: Tensor, known: Tensor) -> Tensor:
    anchors = embeddings[asked].T * _SHARPNESS

    def kernel(rows: Tensor) -> Tensor:
        return (rows @ anchors).sub_(_SHARPNESS).exp_()

    weights = torch.linalg.solve(kernel(embeddings[asked]) + _RIDGE * torch.eye(len(asked)), known)
    return torch.cat([kernel(rows) @ weights for rows in embeddings.split(4096)]).clamp(-1, 1)
