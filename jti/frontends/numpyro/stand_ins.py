"""Giving a NumPyro model's improper sites their proper stand-ins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpyro
from numpyro.primitives import Messenger

from jti.frontends.numpyro.replay import Site, is_discrete, is_latent
from jti.model.improper import form_of, is_improper, log_ratio, stand_in_for

RATIO_SUFFIX = " over its stand-in"


class StandIns(Messenger):
    """Also records each improper site's form in `forms`."""

    def __init__(self, fn: Callable[[], Any], forms: dict[str, str]) -> None:
        self.forms = forms
        super().__init__(fn)

    def process_message(self, msg: Site) -> None:
        if is_latent(msg) and is_improper(msg["fn"]) and not is_discrete(msg):
            self.forms[msg["name"]] = form_of(msg["fn"])
            msg["improper"], msg["fn"] = msg["fn"], stand_in_for(msg["fn"])

    def postprocess_message(self, msg: Site) -> None:
        if (improper := msg.pop("improper", None)) is not None:
            numpyro.factor(msg["name"] + RATIO_SUFFIX, log_ratio(improper, msg["value"]))
