"""Default budgets, which mean the same on any device."""

USUAL_CHAINS = 128


class PerUsualBatch(int):
    """Evaluations for each `USUAL_CHAINS` chains, as a wider batch needs as many steps to mix."""

    def total(self, chains: int) -> float:
        return self * max(chains / USUAL_CHAINS, 1)
