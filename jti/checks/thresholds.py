"""Every number that decides whether a result is reliable, and why it has its value."""

import math

# Many checks run after every round, so each must be far out to keep false alarms rare.
ALARM = 5.0  # in standard errors
# A mode this many nats lighter than the rest is lost in the rounding of any error bar.
NEGLIGIBLE = 12.0

# A leg by itself.
MIN_ROUND_TRIPS = 30  # enough fresh states at β = 1 to weigh modes against each other
MIN_OVERLAPPING_DRAWS = 50  # fewer leave Bennett's ratio, and its error, far from Gaussian
MIN_AUTOCORRELATION_TIMES = 3  # in each chain
MIN_POOLED_AUTOCORRELATION_TIMES = 60  # over all chains, for the error's own error to be a tenth
MAX_REJECTION = 0.9  # of swaps; a ladder with a wider gap is respaced early
MAX_DIVERGENT_SHARE = 0.05  # of moves at β = 1; the jittered step makes a few harmless ones
MAX_HARMLESS_DIVERGENCES = 5
# The usual 1.01 is for 4 chains. Among a hundred, this asks each for about 5 independent draws.
MAX_R_HAT = 1.1
DRIFT_CHANCE = 1e-5  # of a false alarm, over all parameters
MAX_PARETO_K = 0.7  # beyond it, importance weights converge too slowly (Vehtari et al. 2024)
MAX_WEIGHT_SHARE = 0.05  # a heavy tail matters only once one draw holds this much of the weight
MIN_SHORT_RUN_SHARE = 0.3  # of exact draws that count; with less, a batch's model gets a full run

# A leg against others.
LEGS_DIFFER = 3.0  # in standard errors; low, since a false alarm only buys more work
SLACK = 0.05  # in nats, for the bias of a short leg, which its error leaves out
CHECK_ERROR = 0.17  # shows the loss of one of two equal modes, log 2, as four standard errors
POWERLESS_ERROR = 2 * CHECK_ERROR  # a prior leg this rough could not have shown that loss
MAX_UNFINISHED_ERROR = 0.1  # with more, a run that the budget ends was compared too loosely
MAX_MISSED_SHARE = 0.05  # of independent draws, where the reference leg never goes
HARMLESS_MISSED_SHARE = 0.01  # one slow chain in a far tail strands as many, whatever the reference
# A draw is missed if its log weight passes the leg's own largest by the first of these, or their
# 95th percentile by the second, both in nats and in multiples of its distance from their median.
ABOVE_LARGEST, ABOVE_BULK = 2.0, 3.0
# Where a leg has its heaviest tenth of weights, another's draws may be this much more common.
# With 150 effective draws the noise is 0.035, and a leg that was 0.2 nats low showed 0.16.
THINNEST_SHARE, MAX_UNDERVISITED_SHARE = 0.1, 0.12
CONVINCING_ROUND_TRIPS = 1000  # after which a prior leg that is high outranks the reference leg
CONVINCING_SWEEPS = 1024
UNREACHED_SHARE = math.exp(-4)  # the most that a mode may hold if no chain comes near its height

# Trouble, which brings an independent replicate.
MAX_PLAIN_BARRIER = 1.5  # a reference that makes under two swaps in five is a poor fit
HOPELESS_MISFIT = 10.0  # the scatter in nats about a Laplace fit that no refitting will mend
MAX_PLAIN_RUNGS = 8  # a prior leg that leads over more has room for a transition
MAX_REPLICATES = 6  # if so many have disagreed, one that agrees is luck
RECAPTURES = 3  # chains of a fresh search, or fresh scans, that must end in the heaviest mode

# The model.
PRIOR_DRIFT = 6.0  # in standard errors, over two moments of every coordinate
FAR_FROM_POSTERIOR = 15.0  # in nats of likelihood; a failure beyond it cuts off under a millionth
MAX_SATURATION_ERROR = 0.01  # in log Z, a fifth of the default tolerance
MAX_DENSITY_ERROR = 0.01  # in nats; an adaptive solver differs by less from one program to another
# Under an improper prior. A proper posterior's middle four fifths spans far fewer than 9 decades.
MAX_LOG_RANGE = 20.0
MAX_MAGNITUDE = 1e60  # beyond any unit of measure, yet short of overflow
MAX_ELONGATION = 1e10  # a ridge's length over its width; regressing on raw timestamps gives 1e6
