"""The privacy that the Gaussian mechanism spends, and the noise that a budget calls for."""

import math
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

_ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512, 1024)
# Fractional orders are slow to compute, so a search leaves most out. That can only overstate epsilon.
_SEARCH_ORDERS = tuple(order for order in _ORDERS if order >= 1.4 and round(10 * order) % (2 if order < 6 else 10) == 0)


def epsilon(rate: float, noise: float, steps: int, delta: float, orders: tuple[float, ...] = _ORDERS) -> float:
    """Epsilon after so many steps, in each of which a record is drawn at this rate, by Opacus's Rényi accountant.

    `noise` is the deviation over the sensitivity.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order is the")  # the bound is then loose, and still holds
        spent = steps * _divergences(rate, noise, orders)
        return max(float(_accountant().get_privacy_spent(orders=orders, rdp=spent, delta=delta)[0]), 0.0)


@cache
def noise_for(budget: float, rate: float, steps: int, delta: float) -> float:
    """The least noise under which `epsilon` stays within the budget."""
    return _least(lambda noise: epsilon(rate, noise, steps, delta, _SEARCH_ORDERS) - budget, tolerance=1e-3)


@cache
def gaussian_noise(budget: float, delta: float) -> float:
    """The least noise, over the sensitivity, under which one release without sampling stays within the budget."""
    return _least(lambda noise: _gaussian_delta(budget, noise) - delta, tolerance=1e-10)


@cache
def gaussian_epsilon(noise: float, delta: float) -> float:
    """The exact epsilon of one release without sampling."""
    if _gaussian_delta(0, noise) <= delta:
        return 0.0
    return _least(lambda spent: _gaussian_delta(spent, noise) - delta, tolerance=1e-10)


def _gaussian_delta(spent: float, noise: float) -> float:
    """The exact delta at this epsilon: Theorem 8 of Balle and Wang (2018)."""
    from scipy.special import log_ndtr, ndtr  # slow to import, and a run without privacy loads this module too

    half, shift = 0.5 / noise, spent * noise
    return float(ndtr(half - shift) - math.exp(spent + log_ndtr(-half - shift)))


def _least(excess: Callable[[float], float], tolerance: float) -> float:
    """The least positive number at which a falling function is at most 0. It errs upwards, by a relative tolerance."""
    from scipy.optimize import brentq

    of_log = cache(lambda log: excess(math.exp(log)))
    high = 0
    while of_log(high) > 0:
        high += 1
    while of_log(high - 1) <= 0:
        high -= 1
    return math.exp(brentq(of_log, high - 1, high, xtol=tolerance / 2) + tolerance)


@cache
def _accountant() -> Any:
    with patch("logging.basicConfig"):  # Opacus would set up the program's logging
        return import_module("opacus.accountants.analysis.rdp")


@cache
def _divergences(rate: float, noise: float, orders: tuple[float, ...]) -> Any:
    """One step's Rényi divergence at each order."""
    return _accountant().compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=orders)
