"""Proposals: the distributions q that draw samples for a target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..kinds import Fields, Text
from ..lm.checks import choose_shortcuts
from ..lm.decoding import Decoded
from ..lm.kinds import ModelSource
from ..lm.loading import load_like, load_tokenizer
from ..lm.model import LanguageModel
from ..lm.prompts import Ids, Prompt
from ..scorers.calling import text_of

if TYPE_CHECKING:
    from .population import Population
    from .target import Target
from ..served import NO_WEIGHTS


@dataclass(frozen=True)
class Proposal:
    """Another way to draw samples. It changes q alone: the target, and what scorers see, stay as they are.

    Args:
        model: A name, folder or model with the target's vocabulary. None means the target's base model.
        prompt: What the proposal reads instead of each prompt. A string holds `{prompt}` or is put in front; in a
            chat it applies to the last user message. A function takes a prompt and returns a string or chat.
        temperature: None means the target's.
    """

    model: ModelSource | None = None
    prompt: str | Callable[[Text], Text] | None = None
    temperature: float | None = None

    def rewrite(self, content: Text) -> Text:
        if callable(self.prompt):
            return self.prompt(content)
        assert self.prompt is not None
        if isinstance(content, str):
            return self.prompt.replace("{prompt}", content) if "{prompt}" in self.prompt else self.prompt + content
        last = max(index for index, turn in enumerate(content) if turn["role"] == "user")
        return [
            *content[:last],
            {**content[last], "content": self.rewrite(text_of([content[last]]))},
            *content[last + 1 :],
        ]


class Recipe:
    """A proposal that learns from the target before it draws. Used again for that target, it keeps what it learnt.

    Attributes:
        drawn: The samples that learning has taken.
    """

    drawn = 0
    _learnt: tuple[Target, Sampler] | None = None

    def sampler(self, target: Target, prompts: Population, seed: int) -> Sampler:
        if target.reference.served:
            raise ValueError(f"{type(self).__name__} steers token by token, which a Served model does not allow.")
        if self._learnt is None or self._learnt[0] is not target:
            self._learnt = target, self.learn(target, prompts, seed)
        return self._learnt[1]

    def learn(self, target: Target, prompts: Population, seed: int) -> Sampler:
        raise NotImplementedError


type AnyProposal = Proposal | Recipe | Sampler | ModelSource | None


@dataclass(frozen=True)
class Sampler:
    """A proposal that is ready to draw."""

    lm: LanguageModel
    rewrite: Callable[[Text], Text] | None = None

    def sample(self, prompts: list[Prompt], uniforms: Tensor, slopes: bool = False) -> Decoded:
        ids = [prompt.ids for prompt in prompts]
        if self.rewrite is not None:
            distinct = {prompt.key: prompt for prompt in prompts}
            by_key = {key: rewritten(self.lm, prompt, self.rewrite) for key, prompt in distinct.items()}
            ids = [by_key[prompt.key] for prompt in prompts]
        return self.lm.sample(ids, uniforms, slopes)

    def refresh(self) -> None:
        """Called before each training step, for a proposal that keeps its own copy of the policy."""

    def for_batch(self, samples: int, *seed: object) -> Sampler:
        """What draws the next batch, of this many samples in all processes together."""
        return self

    def draws_from(self, lm: LanguageModel) -> bool:
        return self.lm is lm and self.rewrite is None


@dataclass(frozen=True, kw_only=True)
class PendingSampler(Sampler):
    """Holds a recipe until the prompts are known. `steered.ready` then replaces it."""

    recipe: Recipe

    def draws_from(self, lm: LanguageModel) -> bool:
        return False


def rewritten(lm: LanguageModel, prompt: Prompt, rewrite: Callable[[Text], Text]) -> Ids:
    row = {**prompt.columns, "prompt": rewrite(prompt.content)}
    return lm.encode([row])[0].ids


def as_sampler(proposal: AnyProposal, reference: LanguageModel) -> Sampler:
    """Accept None for the reference, a `Proposal`, a recipe, or a model or its name."""
    if isinstance(proposal, Sampler):
        return proposal
    if isinstance(proposal, Recipe):
        return PendingSampler(reference, recipe=proposal)
    if reference.served and proposal is not None:
        raise ValueError(NO_WEIGHTS)
    if not isinstance(proposal, Proposal):
        proposal = Proposal(proposal)
    lm = reference if proposal.model is None else sibling(proposal.model, reference)
    if proposal.temperature is not None and proposal.temperature != lm.temperature:
        if not proposal.temperature > 0:
            raise ValueError(f"A proposal's temperature must be positive, not {proposal.temperature}.")
        lm = lm.variant(temperature=proposal.temperature)
    return Sampler(lm, None if proposal.prompt is None else proposal.rewrite)


def sibling(model: ModelSource, like: LanguageModel, init_kwargs: Fields | None = None, **checks: Any) -> LanguageModel:
    """`model` as a distribution over the same completions as `like`."""
    if isinstance(model, LanguageModel):
        return model
    loaded = load_like(model, like.network.model, init_kwargs)
    lm = LanguageModel(
        loaded,
        like.tokenizer,
        like.max_new_tokens,
        like.temperature,
        like.stop_ids,
        like.max_prompt_length,
        like.chat_template_kwargs,
        like.chunk_tokens,
        like.chunk_samples,
    )
    lm.reading = like.reading
    name, own = loaded.config._name_or_path, like.network.model.config._name_or_path
    same = lm.network.vocabulary == like.network.vocabulary
    if same and isinstance(model, str) and name != own:
        theirs, ours = load_tokenizer(None, loaded).get_vocab(), like.tokenizer.get_vocab()
        same = all(ours.get(token, index) == index for token, index in theirs.items())
    if not same:
        raise ValueError(
            f"{name or 'The other model'} has another vocabulary than {own or 'the base model'} "
            f"({lm.network.vocabulary} and {like.network.vocabulary} embeddings), so their probabilities of the same "
            "tokens cannot be compared. Use a model of the same family."
        )
    choose_shortcuts(lm, **checks)
    lm.world = like.world
    return lm
