"""einsum against NumPy. The inputs are small integers, so every summation order is exact."""

import numpy as np
import pytest

from tests.ops.support.checks import check_values
from tests.ops.support.comparison import EQUAL
from tests.ops.support.dtypes import F32, I32
from tests.ops.support.samples import MODES, make_small_integer_sampler

CASES = [
    ("", [()]),
    (",", [(), ()]),
    (",i->i", [(), (3,)]),
    ("ji", [(2, 3)]),
    ("aB", [(2, 3)]),
    ("ij->", [(2, 3)]),
    ("ii", [(3, 3)]),
    ("ii", [(0, 0)]),
    ("ii->i", [(1, 1)]),
    ("iii->i", [(3, 3, 3)]),
    ("iji->ji", [(3, 2, 3)]),
    ("ijij->ji", [(2, 3, 2, 3)]),
    ("i,j", [(2,), (3,)]),
    ("i,j->", [(2,), (3,)]),
    ("i,i,i", [(3,), (3,), (3,)]),
    (" i j , j k -> k i ", [(2, 3), (3, 4)]),
    ("ij,ij->ij", [(2, 1), (1, 3)]),
    ("ij,jk", [(2, 1), (3, 4)]),
    ("ij,jk", [(2, 1), (0, 4)]),
    ("ij,j,j->i", [(2, 1), (1,), (3,)]),
    ("ii,i->i", [(1, 1), (3,)]),
    ("ij,kl->il", [(2, 3), (4, 5)]),
    ("...", [(2, 3)]),
    ("i...->...", [(2, 3, 4)]),
    ("i...i", [(3, 2, 3)]),
    ("...j,j...", [(2, 3), (3, 4, 1)]),
    ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
    ("...i,i->i...", [(3,), (3,)]),
    ("bn,anm,bm->ba", [(2, 3), (4, 3, 5), (2, 5)]),
    ("ab,cd,bc,de->ea", [(2, 3), (4, 5), (3, 4), (5, 2)]),
    ("bhqd,bhkd->bhqk", [(2, 3, 67, 33), (2, 3, 65, 33)]),
    ("bqhk,bkhd->bqhd", [(2, 67, 3, 65), (2, 65, 3, 33)]),
    ("ikl,ljk->ji", [(67, 9, 11), (11, 131, 9)]),
]


def test_ellipsis_that_the_result_omits_is_summed(client):
    x = np.arange(24).reshape(2, 3, 4)
    assert client.run("einsum", x, subscripts="...i->i").tolist() == x.sum((0, 1)).tolist()


@pytest.mark.parametrize(("subscripts", "shapes"), CASES, ids=str)
def test_einsum_matches_numpy(mode_client, rng, subscripts, shapes):
    operands = [make_small_integer_sampler(rng)(shape, F32) for shape in shapes]
    check_values(mode_client, "einsum", *operands, subscripts=subscripts, tolerance=EQUAL)


@pytest.mark.parametrize("seed", range(30))
def test_random_subscripts_match_numpy(client, seed):
    rng = np.random.default_rng(seed)
    lengths = dict(zip("ijklm", rng.integers(1, 5, 5), strict=True))
    terms = ["".join(rng.choice(list(lengths), rng.integers(4))) for _ in range(rng.integers(1, 5))]
    output_labels = [
        label for label in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.5
    ]
    operands = [
        make_small_integer_sampler(rng)([lengths[label] for label in term], I32) for term in terms
    ]
    subscripts = f"{','.join(terms)}->{''.join(output_labels)}"
    check_values(client.options(mode=MODES[seed % 2]), "einsum", *operands, subscripts=subscripts)
