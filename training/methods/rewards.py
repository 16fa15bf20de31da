"""Calling the config's `reward`. It is given what a model wrote as text, and nothing runs that."""

import copy
import math
import reprlib
import traceback
from collections.abc import Callable
from numbers import Real
from typing import Any

from slmkit.common.errors import UserError
from slmkit.data.loading.record_loaders import Prompt

Reward = Callable[[str, str, dict[str, Any]], float]
_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


class RewardFailed(UserError):
    """The run can go on once the function is mended."""


def reward_of(reward: Reward, prompt: Prompt, reply: str) -> float:
    try:
        value: Any = reward(prompt.text, reply, copy.deepcopy(prompt.record))
    except Exception as error:  # the config's code
        frames = traceback.extract_tb(error.__traceback__)[1:2]
        place = "".join(f" at {frame.filename}, line {frame.lineno}" for frame in frames)
        problem = f"raised {error!r}{place}"
    else:
        number = value.item() if getattr(value, "ndim", None) == 0 else value  # numpy's, or torch's
        if isinstance(number, Real) and math.isfinite(number):
            return float(number)
        problem = f"returned {_SHORT.repr(value)}, which is not a finite number"
    raise RewardFailed(
        f"reward {problem}, for the prompt {_SHORT.repr(prompt.text)} and the reply "
        f"{_SHORT.repr(reply)}. The steps so far are kept: mend it, and run the same command"
    )
