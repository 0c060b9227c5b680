"""Choose and build a learner's parts. To swap a critic, an estimator or a controller's settings, edit this file."""

from ..critics.base import Critic
from ..critics.baseline import ReturnBaseline
from ..critics.token_critic import TokenCritic
from ..ebm.proposal import Sampler
from ..ebm.target import Target
from ..lm.model import LanguageModel
from ..maths.divergences import Divergence
from .best import BestReward, NoCritic
from .collector import Collector
from .controllers.brake import Brake
from .controllers.guard import Guard
from .controllers.handover import Handover
from .controllers.moments import MomentCorrection
from .controllers.rate import LearningRate
from .controllers.refit import Refit
from .controllers.sharpening import Sharpening
from .controllers.stopping import Stopping
from .estimators import Estimator, FDivergence, ReverseKL
from .listed import ListedLearner
from .probe import StepProbe
from .solved import Solved
from .step import Learner
from .weights import TrainedWeights


def assemble(
    policy: LanguageModel,
    target: Target,
    divergence: Divergence,
    *,
    seed: int = 0,
    coverage: float = 0.0,
    token_credit: bool = True,
    token_calls: int = 0,
    match_moments: bool = False,
    constraint_rate: float | None = None,
    stop_tolerance: float | None = None,
    max_recoveries: int | None = None,
    learning_rate: float = 0.0,
    search_rate: bool = False,
    step_kl: float | None = None,
    proposal: Sampler | None = None,
    lagged: bool = False,
    restorable: bool = True,
    listed: bool = False,
) -> Learner:
    """Arguments are named as in `GDCConfig`, or in the part that takes them. By default, every controller is off."""
    critic: Critic
    estimator: Estimator
    if target.keeps_best:
        critic, estimator = NoCritic(), BestReward(target, coverage)
        max_recoveries = None  # The guard's distance needs a Z, and may rightly grow without end here.
    elif divergence == "reverse_kl":
        critic, estimator = ReturnBaseline(target, seed), ReverseKL(token_credit)
    else:
        twisted = token_credit and divergence == "js"
        critic = TokenCritic(target, seed, twisted, token_calls if twisted else 0)
        estimator = FDivergence(divergence, token_credit)
    weights = TrainedWeights(policy.network.model, restorable)
    # Sharpening leaves p on purpose, and reverse KL has no Z to measure progress by. A reward's heavy weights make a
    # batch's progress look like noise: under the brake, JS learned nothing from a sentiment classifier's logit.
    measurable = not (constraint_rate or divergence == "reverse_kl" or target.declaration.rewards)
    return (ListedLearner if listed else Learner)(
        target=target,
        world=policy.world,
        weights=weights,
        collector=Collector(policy, target, critic, proposal, lagged),
        critic=critic,
        estimator=estimator,
        probe=StepProbe(policy, weights),
        guard=Guard(weights, max_recoveries),
        handover=Handover(),
        moments=MomentCorrection(match_moments),
        sharpening=Sharpening(constraint_rate),
        rate=LearningRate(learning_rate, search_rate, step_kl),
        brake=Brake(search_rate and step_kl is None and measurable),
        stopping=Stopping(stop_tolerance, constraint_rate or 0.0, estimator.converged),
        refit=Refit(target),
        solved=Solved(target),
    )


def check_divergence(divergence: Divergence, target: Target) -> None:
    """Call it again after a fit, which can find that a moment is a constraint."""
    if divergence == "reverse_kl" and target.constrained and not target.keeps_best:
        names = ", ".join(map(repr, target.required)) or "shares that sum to 1"
        raise ValueError(
            f"Reverse KL is infinite under a pointwise constraint ({names}): the policy always gives some probability "
            "to what the target forbids. Use divergence='js', or a small α such as 0.15, which is nearly as "
            "mode-seeking."
        )
