"""Time from launch to the best whole-scan Dice of the usual MONAI and Flower recipe.

Both sides have the same three sites of `pancreas-ct` and the same test scans. The peer is scored
after every round, and its best round sets the target. fedrad runs complete four-line studies with
doubling round counts, and the time of the first that reaches the target counts.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import Comparison
from benchmarks.pancreas_sites import PancreasCase, StudyResult, list_cases, simulate_study
from benchmarks.peers import flower

PEER_ROUND_COUNT, PEER_EPOCHS_PER_ROUND = 40, 5
PEER_CHANNELS = (16, 32, 64, 128, 256)
FEDRAD_ROUND_COUNTS = (2, 4, 8, 16, 32, 64)
# The best round of a plateau is noisy and tends to be late, so a lower target is timed too.
DICE_MARGIN = 0.01


def _run_peer(cases: Sequence[PancreasCase], directory: Path) -> list[dict[str, float]]:
    files_by_site: dict[str, dict[str, list[dict[str, str]]]] = {}
    for case in cases:
        splits = files_by_site.setdefault(case.site, {"train": [], "test": []})
        files = {"image": str(case.image), "label": str(case.label)}
        splits["test" if case.is_test else "train"].append(files)
    return flower.run_federation(
        directory,
        PEER_ROUND_COUNT,
        len(files_by_site),
        cases=list(files_by_site.values()),
        channels=PEER_CHANNELS,
        epochs=PEER_EPOCHS_PER_ROUND,
    )


def _run_fedrad(cases: Sequence[PancreasCase], directory: Path, target: float) -> list[StudyResult]:
    results = []
    for round_count in FEDRAD_ROUND_COUNTS:
        result = simulate_study(cases, directory / str(round_count), [f"rounds={round_count}"])
        print(f"  {round_count} rounds: Dice {result.mean_dice:.3f} in {result.seconds:.0f} s")
        results.append(result)
        if result.mean_dice >= target:
            break
    return results


def run_comparisons(scratch: Path, data_directory: Path | None) -> Iterator[Comparison]:
    """Yield the seconds to each target. fedrad's are infinite if no study reaches it."""
    if not data_directory:
        print("time-to-dice is skipped: it needs --data")
        return
    cases = list_cases(data_directory / "pancreas-ct")
    peer_rounds = _run_peer(cases, scratch / "peer")
    best_dice = max(each["dice"] for each in peer_rounds)
    results = _run_fedrad(cases, scratch / "fedrad", best_dice)
    targets = {"the peer's best": best_dice, f"{DICE_MARGIN} below it": best_dice - DICE_MARGIN}
    for name, target in targets.items():
        yield Comparison(
            f"time to Dice {target:.3f} on pancreas-ct, {name}",
            "MONAI U-Net with Flower FedAvg",
            ours=next((each.seconds for each in results if each.mean_dice >= target), math.inf),
            theirs=next(each["seconds"] for each in peer_rounds if each["dice"] >= target),
            unit="s",
        )
