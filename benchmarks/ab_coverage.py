"""How often the intervals of `readout` hold the truth: python -m benchmarks.ab_coverage

The users are synthetic. They differ in how many items they see and in how readily they click, and
the active ones click less. The treatment raises every user's rate by a tenth. Beside ours is the
interval that takes each shown item for independent.
"""

import argparse

import numpy as np

from xcrossnet_rec.experiments.ab_statistics import MISMATCH, ArmRatio, Difference, chance_of_counts

LIFT = 0.1
SETTINGS = {  # users, the treatment's share, the spread of their log activity, the mean rate
    "even": (2_000, 0.5, 1.0, 0.05),
    "few users": (200, 0.5, 1.0, 0.05),
    "a tenth treated": (2_000, 0.1, 1.0, 0.05),
    "very uneven activity": (2_000, 0.5, 2.0, 0.05),
    "both": (2_000, 0.1, 2.0, 0.05),
    "both, more users": (20_000, 0.1, 2.0, 0.05),
    "rare clicks": (5_000, 0.5, 1.0, 0.0005),
}


def draw_users(random, count, spread, rate):
    """Return the items that each sees, and its click rate under the control."""
    activity = random.normal(size=count)
    shown = 10 * np.ceil(np.exp(spread * activity).clip(max=2000))
    return shown, (rate * random.gamma(1, size=count) * np.exp(-0.2 * activity)).clip(max=0.8)


def coverage(users, share, spread, rate, trials, seed=0):
    """Return the shares of the trials in which each interval held, and of false alarms."""
    random = np.random.default_rng(seed)
    shown, rates = draw_users(random, 2_000_000, spread, rate)  # the population
    truths = LIFT * (shown @ rates) / shown.sum(), LIFT * (shown @ rates) / len(shown)
    held = {name: [] for name in ("an item", "a user", "lift", "naive", "mismatch")}
    for _ in range(trials):
        drawn, treated = random.integers(len(shown), size=users), random.random(users) < share
        seen = shown[drawn]
        clicks = random.binomial(seen.astype(int), rates[drawn] * (1 + LIFT * treated)) * 1.0
        arms = ~treated, treated
        by_item, by_user = (
            Difference.of(*(ArmRatio.of(clicks[arm], exposures[arm]) for arm in arms))
            for exposures in (seen, np.ones(users))
        )
        means = np.array([by_item.control, by_item.treatment])
        error = np.sqrt((means * (1 - means) / [seen[arm].sum() for arm in arms]).sum())
        for name, truth, interval in (
            ("an item", truths[0], by_item.interval),
            ("a user", truths[1], by_user.interval),
            ("lift", LIFT, by_item.lift_interval),
            ("naive", truths[0], by_item.difference + 1.96 * error * np.array([-1, 1])),
        ):
            if interval is not None:
                held[name].append(interval[0] <= truth <= interval[1])
        held["mismatch"].append(chance_of_counts(*map(np.sum, arms), share) < MISMATCH)
    return {name: float(np.mean(found)) for name, found in held.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name, setting in SETTINGS.items():
        found = coverage(*setting, options.trials, options.seed)
        print(f"{name:<22}{setting}", *(f"{x}: {y:.2%}" for x, y in found.items()), sep="  ")


if __name__ == "__main__":
    main()
