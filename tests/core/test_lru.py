from opserve_core.lru import LRUCache


def test_the_least_recently_used_entry_is_evicted():
    evicted = []
    cache = LRUCache(2, on_evict=lambda key, value: evicted.append((key, value)))
    cache.put("a", 1)
    cache.put("b", 2)
    assert cache.get("a") == 1
    cache.put("c", 3)
    assert evicted == [("b", 2)]
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_replacing_popping_and_clearing_release_weight_without_eviction():
    evicted = []
    cache = LRUCache(max_weight=5, get_weight=len, on_evict=lambda key, _: evicted.append(key))
    cache.put("a", "xxxx")
    cache.put("a", "xx")
    cache.put("b", "xxx")
    assert cache.pop("a") == "xx"
    assert cache.pop("a") is None
    cache.put("c", "xx")
    cache.clear()
    cache.put("d", "xxxxx")
    assert (evicted, len(cache)) == ([], 1)


def test_a_value_over_the_weight_limit_is_not_retained():
    cache = LRUCache(max_weight=2, get_weight=len)
    cache.put("a", "xxx")
    assert cache.get("a") is None
