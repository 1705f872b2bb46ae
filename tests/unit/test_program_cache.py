import os

from tpu_ray.training.compile import ProgramCache


def test_an_entry_comes_back_whole_or_not_at_all(tmp_path):
    cache = ProgramCache(str(tmp_path / "programs"))
    assert cache.get("a") is None
    cache.put("a", b"executable")
    assert cache.get("a") == b"executable"
    stored = tmp_path / "programs" / "a"
    stored.write_bytes(stored.read_bytes()[:-1])
    assert cache.get("a") is None


def test_the_entry_used_longest_ago_makes_room(tmp_path):
    cache = ProgramCache(str(tmp_path), max_bytes=2500)
    for age, key in enumerate("ab"):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    cache.get("a")
    cache.put("c", bytes(1000))
    cache.put("too large", bytes(3000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]


def test_a_folder_that_cannot_be_written_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()
    cache = ProgramCache(str(tmp_path / "file" / "programs"))
    cache.put("a", b"executable")
    assert cache.get("a") is None
