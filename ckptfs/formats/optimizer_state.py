"""What each tensor of an optimizer holds before the first step, as far as its name tells."""

import re
from typing import NamedTuple

from ckptfs.regexes import lazy_regex


class Part(NamedTuple):
    """One tensor of an optimizer's state."""

    # Its kind, such as `momentum` or `accumulator`. `state` if nothing tells.
    name: str
    # What a new optimizer fills it with. None if that is not known.
    start: float | None = None
    # A setting, such as the learning rate, is not state, and stays.
    is_setting: bool = False
    # A new optimizer does not have it yet, and no value would do the same.
    is_absent: bool = False
    # For a moving average, the stored path of its weight, if that is known.
    average_of: str | None = None
    # The file does not say whether it is an average, so only its values can show that.
    is_presumed: bool = False


AVERAGE, ACCUMULATOR, LOSS_SCALE, UNKNOWN = "average", "accumulator", "loss_scale", "state"


def _any_of(names: str) -> re.Pattern[str]:
    return lazy_regex("|".join(names.split()))


_FROM_ZERO = _any_of(r"""
    iter iterations? step step_counter good_steps [mvucr] vhat v[rc] mg rms norm linears? momentums? velocit(y|ies)
    velocity_hats? average_gradients? accumulated_(grad|gradient|delta_var)s? gradient_accumulator
    (max_)?exp_avg(_sq(_row|_col)?)? exp_inf momentum_buffer square_avg grad_avg acc_delta prev ax (row|col)_var
    accum_(grad|var|update) (adam|lamb)_[mv] adafactor_\w+ .+_slot_(m|v|vr|vc) Ftrl_1 RMSProp_[12]
    ((Lazy|N|R)?Adam(W|ax|Optimizer)?|Nadam|Momentum(W|Optimizer)?|Adadelta|LAMB|LARS(Optimizer)?)(_\d+)?
""")
# Products, and the mean square of TF1's RMSProp.
_FROM_ONE = _any_of("u_product m_cache momentum_cache mu_product RMSProp")
_ACCUMULATOR = _any_of(r"accumulators? sum (Proximal)?Adagrad(_\d+)? Ftrl")
_LOSS_SCALE = _any_of("current_loss_scale dynamic_scale loss_scale")
_SETTING = _any_of(r"(current_)?learning_rate lr beta_[12] decay weight_decay rho epsilon")


def part_named(name: str) -> Part:
    """By the last component of a tensor's path, or the attribute that its optimizer keeps it in."""
    name = name.removesuffix(":0").lstrip("_")
    if _FROM_ZERO.fullmatch(name):
        return Part(name, 0.0)
    if _FROM_ONE.fullmatch(name):
        return Part(name, 1.0)
    if _ACCUMULATOR.fullmatch(name):
        return Part(ACCUMULATOR)
    if _LOSS_SCALE.fullmatch(name):
        return Part(LOSS_SCALE)
    return Part(UNKNOWN if name.isdigit() else name, is_setting=bool(_SETTING.fullmatch(name)))


def number(value: object) -> float | None:
    """A setting from a configuration, if it is a plain number."""
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None
