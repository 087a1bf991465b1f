from opserve_service.fair_share import FairShare


def test_a_sole_owner_can_use_the_whole_capacity():
    assert FairShare(256, ["a"]).get_available("a") == 256


def test_saturating_owners_leave_each_other_owner_its_minimum():
    share = FairShare(3200, "abcd")
    assert share.get_limit("a") == share.get_available("a") == 2900
    for owner in "abc":
        share.add_usage(owner, share.get_available(owner))
    assert [share.get_available(owner) for owner in "abcd"] == [0, 0, 0, 100]
    share.add_usage("a", -2900)
    assert (share.total_used, share.get_available("d")) == (200, 2900)


def test_an_owner_limit_caps_only_that_owner():
    share = FairShare(1600, "ab", {"a": 30})
    share.add_usage("a", 20)
    assert (share.get_available("a"), share.get_available("b")) == (10, 1500)


def test_each_owner_gets_one_unit_even_if_there_are_more_owners_than_units():
    share = FairShare(2, "abc")
    share.add_usage("a", 1)
    share.add_usage("b", 1)
    assert [share.get_available(owner) for owner in "abc"] == [0, 0, 1]
