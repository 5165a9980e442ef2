"""Fixed-point sums and their masks, as pure functions."""

import secrets

import numpy as np
import pytest
from Crypto.Protocol.SecretSharing import Shamir
from hypothesis import given
from hypothesis import strategies as st

from fedrad import UserError
from fedrad_common.aggregation import increments, masking, updates
from fedrad_common.aggregation.groups import ReportingConstraints, create_reporting_groups
from fedrad_common.aggregation.masking import MaskGenerator, MaskingError, MaskingParticipant
from fedrad_common.aggregation.secret_sharing import SecretRecovery
from fedrad_common.aggregation.sums import OutOfRangeError, add_sums, decode_sums, encode_sums
from fedrad_common.aggregation.updates import FixedPointEncoding
from tests.support import scans

ENCODING_32_BIT = FixedPointEncoding(bits=32, range=128)


def create_participants(count, context="a sum"):
    private_keys = {f"s{n:03}": secrets.token_bytes(32) for n in range(count)}
    keys = {site: masking.derive_public_key(key) for site, key in private_keys.items()}
    threshold = max(3, masking.get_min_threshold(count))
    return {
        site: MaskingParticipant(site, private_keys[site], keys, threshold, context)
        for site in keys
    }


def run_masked_sum(values, before_offer=(), before_upload=(), before_reveal=()):
    """Return the unmasked total and the masked values. `before_*` are indices of dropped sites."""
    participants = create_participants(len(values))
    sites, threshold = list(participants), participants["s000"].threshold
    masks = {
        site: MaskGenerator(participants[site])
        for n, site in enumerate(sites)
        if n not in before_offer
    }
    offers = {site: each.create_offer(1) for site, each in masks.items()}
    sent = {
        site: add_sums([values[n]])
        for n, site in enumerate(sites)
        if n not in {*before_offer, *before_upload}
    }
    for site in sent:
        masks[site].apply_masks(sent[site], offers)
    revealed = {
        site: participants[site].reveal_shares(offers, sent)
        for site in sent
        if sites.index(site) not in before_reveal
    }
    total = add_sums(sent.values())
    masking.remove_masks(total, participants, threshold, offers, sent, revealed)
    return total, sent


def compute_mean(shared, models, weights, encoding=ENCODING_32_BIT, add=add_sums):
    encoded = [
        {"update": updates.encode_update(updates.compute_update(model, shared), encoding, weight)}
        for model, weight in zip(models, weights, strict=True)
    ]
    return dict(
        updates.apply_update(shared, add(encoded)["update"], 1 / (encoding.scale * sum(weights)))
    )


@given(st.lists(st.integers(1, 100_000), min_size=1, max_size=100))
def test_mean_is_weighted_by_case_count_and_independent_of_order(cases):
    rng = np.random.default_rng(cases)
    shared = {"w": rng.normal(0, 0.1, (7, 11)).astype("f4")}
    models = [{"w": shared["w"] + rng.normal(0, 0.01, (7, 11)).astype("f4")} for _ in cases]
    weights = np.divide(cases, sum(cases)).tolist()
    mean = compute_mean(shared, models, weights)["w"]
    exact = np.average([model["w"].astype("f8") for model in models], axis=0, weights=cases)
    assert np.abs(mean - exact).max() <= ENCODING_32_BIT.get_error_bound(len(cases)) + 5e-8
    assert np.array_equal(mean, compute_mean(shared, models[::-1], weights[::-1])["w"])


@pytest.mark.parametrize(
    ("sites", "encoding"),
    [
        (3, FixedPointEncoding.select_16_bit(3, 0.1)),
        (10, FixedPointEncoding.select_16_bit(10, 0.01)),
        (100, ENCODING_32_BIT),
    ],
)
def test_masked_mean_matches_plain_mean_for_unequal_sites_at_the_range_limit(sites, encoding):
    rng = np.random.default_rng(sites)
    cases = np.array([10**7, 1, *rng.integers(1, 10**4, sites - 2)])
    changes = rng.uniform(-encoding.range, encoding.range, (sites, 50)).astype("f4")
    changes[:, :2] = encoding.range, -encoding.range
    shared, models = {"w": np.zeros(50, "f4")}, [{"w": change} for change in changes]
    mean = compute_mean(
        shared, models, cases / cases.sum(), encoding, lambda each: run_masked_sum(each)[0]
    )["w"]
    exact = np.average(changes.astype("f8"), axis=0, weights=cases)
    assert np.abs(mean - exact).max() <= encoding.get_error_bound(sites) + encoding.range * 2**-22


def test_16_bit_encoding_requires_few_sites_and_small_updates():
    assert FixedPointEncoding.select_16_bit(4, 0.05) == FixedPointEncoding(bits=16, range=0.25)
    assert (
        FixedPointEncoding.select_16_bit(64, 0.05)
        is FixedPointEncoding.select_16_bit(4, 1)
        is FixedPointEncoding.select_16_bit(4, None)
        is None
    )
    with pytest.raises(UserError, match="at most 100"):
        scans.create_study().with_sites([f"s{n}" for n in range(101)])


@given(st.sampled_from([(1, 1), (3, 5, 2), (2, 70_000), (900, 4, 27)]), st.floats(1e-44, 10))
def test_increment_reproduces_the_server_model_within_the_error_bound(shape, size):
    rng = np.random.default_rng(shape)
    before = {"w": rng.normal(0, size, shape).astype("f4"), "b": np.ones(3, "f4"), "n": np.array(7)}
    change = rng.standard_t(2, shape) * size
    change[-1] = 0
    exact = {"w": (before["w"] + change).astype("f4"), "b": before["b"] / 3, "n": np.array(7)}
    increment = {}
    server = dict(increments.quantize_increment(before, exact.items(), increment))
    site = increments.apply_increment(before, increment)
    assert list(site) == list(exact)
    assert all(site[name].tobytes() == server[name].tobytes() for name in exact)
    assert increment["w"].nbytes == before["w"].size
    assert np.array_equal(site["b"], exact["b"]) and site["n"] == 7
    for actual, expected, row_change in zip(site["w"], exact["w"], change, strict=True):
        bound = np.abs(row_change).max() / 254 + 1e-6 * np.abs(expected).max() + 1e-35
        assert np.abs(actual - expected).max() <= 1.001 * bound


@given(st.lists(st.integers(1, 100), min_size=1, max_size=9, unique=True), st.randoms())
def test_secret_recovery_matches_shamir_combine(holders, random):
    shares = [random.randbytes(16) for _ in holders]
    assert SecretRecovery(holders).recover_secret(shares) == Shamir.combine(
        [*zip(holders, shares, strict=True)]
    )


def test_integer_buffers_keep_their_shape_type_and_value():
    shared = {"count": np.array(7), "gain": np.array(1, "f4"), "half": np.ones(2, "f2")}
    mean = compute_mean(shared, [{name: array + 2 for name, array in shared.items()}], [1])
    assert [(a.shape, a.dtype) for a in mean.values()] == [
        (a.shape, a.dtype) for a in shared.values()
    ]
    assert (mean["count"], mean["gain"], mean["half"].tolist()) == (7, 3, [3, 3])


def test_rounding_never_makes_a_variance_negative():
    shared, encoding = (
        {"norm.running_var": np.full(1, 2.9e-5, "f4")},
        FixedPointEncoding(bits=16, range=0.25),
    )
    models = [{"norm.running_var": np.zeros(1, "f4")}] * 3
    assert compute_mean(shared, models, [1 / 3] * 3, encoding)["norm.running_var"] == 0


@pytest.mark.parametrize("value", [np.nan, np.inf, 129, -129])
def test_out_of_range_value_raises_instead_of_clipping(value):
    assert not updates.get_max_magnitude(np.array([0, value], "f4")) <= 128
    with pytest.raises(OutOfRangeError):
        compute_mean({"w": np.zeros(2, "f4")}, [{"w": np.array([0, value], "f4")}], [1])
    with pytest.raises(OutOfRangeError):
        encode_sums({"n": np.array(value * 2.0**24)})


@given(st.integers(3, 9), st.data())
def test_dropouts_at_any_stage_are_recovered_unless_below_threshold(sites, data):
    stages = data.draw(st.lists(st.integers(0, 9), min_size=sites, max_size=sites))
    before_offer, before_upload, before_reveal = (
        [n for n in range(sites) if stages[n] == s] for s in (1, 2, 3)
    )
    sums = [{"n": np.array(n + 1.0), "x": np.linspace(-n, 1e6, 50)} for n in range(sites)]
    values = [encode_sums(each) for each in sums]
    if sites - len(before_offer + before_upload + before_reveal) < max(3, sites // 2 + 1):
        with pytest.raises(MaskingError):
            run_masked_sum(values, before_offer, before_upload, before_reveal)
        return
    total = decode_sums(run_masked_sum(values, before_offer, before_upload, before_reveal)[0])
    expected = add_sums(sums[n] for n in range(sites) if n not in before_offer + before_upload)
    assert total["n"] == expected["n"]
    assert np.allclose(total["x"], expected["x"], rtol=0, atol=1e-6)


def test_masked_values_are_uniformly_distributed():
    total, sent = run_masked_sum([{"x": np.zeros(200_000, "i2")}] * 3)
    assert not total["x"].any()
    for values in (*sent.values(), add_sums(sent.values())):
        counts = np.bincount(values["x"].view("u1"), minlength=256)
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 450  # chi-square, 255 df
        assert not np.array_equal(values["x"][:1000], values["x"][65536:66536])


def test_modified_offer_or_offer_from_another_context_is_rejected():
    participants = create_participants(3)
    offers = {
        site: MaskGenerator(participant).create_offer(5)
        for site, participant in participants.items()
    }
    recipient, other = participants["s000"], participants["s001"]
    other_context = MaskingParticipant(other.site, other.private_key, other.keys, 3, "another sum")
    for forged in (
        offers["s001"].model_copy(update={"key": offers["s002"].key}),
        offers["s001"].model_copy(update={"patients": 500}),
        offers["s002"],
        MaskGenerator(other_context).create_offer(5),
    ):
        with pytest.raises(MaskingError, match="offer of s001"):
            recipient.decrypt_shares(offers | {"s001": forged})


@given(
    st.lists(
        st.tuples(st.integers(0, 12), st.sampled_from([1, 5, 10]), st.sampled_from([2, 3, 4])),
        min_size=1,
        max_size=8,
    )
)
def test_reporting_groups_satisfy_min_patients_and_min_sites(constraints):
    sites = {str(index): ReportingConstraints(*each) for index, each in enumerate(constraints)}
    groups = create_reporting_groups(sites)
    members = [site for group in groups for site in group]
    with_patients = [site for site in sites if sites[site].patients]
    assert len(members) == len(set(members))
    for group in groups:
        patients, min_patients, min_sites = zip(*(sites[site] for site in group), strict=True)
        assert sum(patients) >= max(min_patients)
        assert len(group) == 1 or len(group) >= max(*min_sites, min(3, len(with_patients)))
    if sum(each[0] for each in constraints) >= 10 and len(with_patients) >= 4:
        assert sorted(members) == with_patients
